"""Prints docs/settings.md."""

from vla_rl.config import reference

INTRODUCTION = """\
# Settings

Every command takes `key=value` arguments. Later layers win: these defaults, the adapter's own defaults, the `loss`
preset, a saved run (`run=`), `config=`, and the command line, where the last of a repeated key wins.

`adapter=x` is short for `adapter.name=x`, and likewise for `data`, `env`, `trainer`, `parallel` and `loss`. Text is
taken as typed: `007` stays `007`, and `${...}` is not expanded. `null` unsets a value. In a YAML file, `1e-6` is a
number, a Windows path works with or without quotes, and paths are relative to the working folder.

`make docs` generates this page.
"""

print(INTRODUCTION, reference.markdown(), sep="\n", end="")
