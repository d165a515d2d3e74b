"""Runs written by hand, and pages as a parser reads them."""

import base64
import io
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from tests.support.runs import command, write_rows

SETTINGS = {"trainer": {"name": "grpo"}, "rollout": {"groups": 4, "max_new_tokens": 64}, "reward": {"number": 1.0}}
VOID = {"meta", "img"}


def ramp(*corners):
    """A metric that goes through these values, evenly spaced over the run."""
    return lambda progress: float(np.interp(progress, np.linspace(0, 1, len(corners)), corners))


HEALTHY = {
    "reward": ramp(0.2, 0.6),
    "loss": 0.0,
    "kl": ramp(0, 0.1),
    "entropy": ramp(1.0, 0.6),
    "logprob_gap": 1e-6,
    "flat_share": 0.3,
    "truncated_share": 0.05,
    "samples": 32,
    "time/step": 2.0,
    "time/sample": 1.5,
    "time/update": 0.5,
} | dict.fromkeys(["failed", "unscored_share", "skipped_rows", "skipped_updates"], 0)


def write_run(folder, metrics=(), settings=(), steps=100, noise=0.0, seed=0, **logs):
    """A healthy run, but for `metrics`. `noise` is the reward's."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(SETTINGS | dict(settings)))
    rows, random = [], np.random.default_rng(seed)
    for step, progress in enumerate(np.linspace(0, 1, steps), 1):
        row = {name: one(progress) if callable(one) else one for name, one in (HEALTHY | dict(metrics)).items()}
        rows.append({"step": step} | row | ({"reward": row["reward"] + random.normal(0, noise)} if noise else {}))
    for name, some in {"metrics": rows, **logs}.items():
        write_rows(folder / f"{name}.jsonl", some)
    return folder


class Element:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.children = tag, dict(attributes), []

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def all(self, name=""):
        """Descendants by tag, `.class` or `#id`."""
        found = []
        for child in (child for child in self.children if isinstance(child, Element)):
            classes = [f".{one}" for one in child.attributes.get("class", "").split()]
            found += [child] * (name in ("", child.tag, f"#{child.attributes.get('id')}", *classes)) + child.all(name)
        return found

    def texts(self, name):
        return [" ".join(element.text.split()) for element in self.all(name)]

    def chart(self, title):
        (chart,) = [chart for chart in self.all(".chart") if chart.texts("h4") == [title]]
        return chart

    def images(self):
        sources = [image.attributes["src"].partition(";base64,")[2] for image in self.all("img")]
        return [Image.open(io.BytesIO(base64.b64decode(source))) for source in sources]


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", {})]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(element := Element(tag, attributes))
        self.open += [] if tag in VOID else [element]

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def read_page(path):
    parser = _Parser()
    parser.feed(Path(path).read_text(encoding="utf-8"))
    (page,) = parser.open
    return page


def page_of(run, *arguments):
    (result,) = command("report", f"run={run}", *arguments)
    return read_page(result["report"])
