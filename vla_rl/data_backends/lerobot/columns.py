"""A Parquet column as an array of finite numbers."""

import numpy as np
import pyarrow
import pyarrow.compute

from vla_rl.data_backends.lerobot.faults import LEAVE_OUT, spans
from vla_rl.errors import UserError


def numbers(table: pyarrow.Table, key: str, dtype: type[np.floating]) -> np.ndarray:
    """[rows, dimensions], read-only, from a column of numbers or of lists of them, fixed, variable or nested.

    The error names every row that is at fault.
    """
    values = table[key].combine_chunks()
    if isinstance(values, pyarrow.ExtensionArray):
        values = values.storage
    frames, faults = np.arange(len(table)), []
    while hasattr(values.type, "value_type") and not pyarrow.types.is_dictionary(values.type) and len(frames):
        lengths = pyarrow.compute.list_value_length(values).fill_null(0).to_numpy().reshape(len(frames), -1)
        usual = _usual(lengths)
        short, long = (lengths < usual).any(1), (lengths > usual).any(1)
        for odd, words in ((short, "empty or shorter"), (long, "longer")):
            faults += [f"{words} than the others at frame {spans(frames[odd])}"] if odd.any() else []
        if (short | long).any():
            values, frames = values.filter((~(short | long)).repeat(lengths.shape[1])), frames[~(short | long)]
        values = values.flatten()
    if len(frames):
        kinds = (pyarrow.types.is_floating, pyarrow.types.is_integer, pyarrow.types.is_boolean)
        if not any(is_kind(values.type) for is_kind in kinds):
            raise UserError(f"'{key}' holds {values.type}, not numbers. Check data.action and data.state.")
        with np.errstate(over="ignore"):
            found = values.to_numpy(zero_copy_only=False).astype(dtype).reshape(len(frames), -1)
        for bad, word in ((np.isnan(found), "NaN"), (np.isinf(found), "infinite")):
            if bad.any():
                faults += [f"{word} at frame {spans(frames[bad.any(1)])}, dimension {spans(bad.any(0).nonzero()[0])}"]
    if faults:
        raise UserError(f"'{key}' is {'; and '.join(faults)}. {LEAVE_OUT}")
    found.flags.writeable = False
    return found


def _usual(lengths: np.ndarray) -> int:
    """The commonest above 0, and of two the greater."""
    counts = np.bincount(lengths.ravel(), minlength=2)[1:]
    return len(counts) - int(counts[::-1].argmax()) if counts.any() else 1
