import msgpack
import numpy as np
import pytest

from tests.serving.clients import as_map, packed
from vla_rl.errors import UserError
from vla_rl.serving.codec import MAX_DEPTH, MAX_VALUES, pack, unpack

DTYPES = ["?", "i1", "u1", *(order + code for order in "<>" for code in ("i2", "u2", "i4", "u8", "f2", "f4", "f8"))]


def any_array(random):
    dtype, shape = np.dtype(random.choice(DTYPES)), random.integers(0, 4, random.integers(0, 5))
    array = np.frombuffer(random.bytes(int(shape.prod()) * dtype.itemsize + 8), dtype, shape.prod()).reshape(shape)
    return array.T if random.random() < 0.5 else array


def test_arrays_are_written_as_openpi_does_and_read_back_bit_for_bit():
    random = np.random.default_rng(0)
    for _ in range(500):
        array = any_array(random)
        data = pack({"a": [{"b": array}]})
        assert data == packed({"a": [{"b": array}]})
        back = unpack(data)["a"][0]["b"]
        assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize("value", [np.float32(0.1), np.float16(-2), np.int8(-128), np.uint64(2**64 - 1), np.True_])
def test_a_numpy_scalar_keeps_its_type(value):
    assert msgpack.unpackb(pack(value)) == {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    assert type(back := unpack(pack(value))) is type(value) and back == value


def test_plain_values_and_arrays_of_text_are_read():
    plain = {"text": "né", "bytes": b"\xff", "list": [None, True, -3, 2**63, 0.5, {}], "long": list(range(70))}
    assert unpack(packed(plain)) == plain
    assert unpack(packed({b"prompt": np.array("né")}))["prompt"] == "né"


def test_damaged_bytes_are_refused_or_read_as_plain_msgpack_reads_them():
    random, refused = np.random.default_rng(1), 0
    for _ in range(4000):
        data = bytearray(pack({"x": any_array(random), "n": [np.int8(3), np.float32(1)], "t": np.array(["ab"])}))
        for _ in range(random.integers(1, 4)):
            at = random.integers(len(data))
            data[at : at + random.integers(3)] = random.bytes(random.integers(3))
        try:
            value = unpack(bytes(data))
        except UserError:
            refused += 1
            continue
        plain = msgpack.unpackb(data)
        if isinstance(value, dict) and isinstance(value.get("x"), np.ndarray):
            assert value["x"].tobytes() == plain["x"][b"data"] and list(value["x"].shape) == plain["x"][b"shape"]
    assert 2000 < refused < 4000


def test_every_part_of_a_message_is_refused():
    data = pack({"state": np.zeros(3), "prompt": "go"})
    for length in range(len(data)):
        with pytest.raises(UserError, match="msgpack"):
            unpack(data[:length])


@pytest.mark.parametrize(
    "dtype",
    ["O", "|O8", "|V8", "<c8", "<M8[s]", "<m8", "<f16", "f4,f4", "(2,)f4", "<U0", "T", "", 8, None, [["a", "f8"]]],
)
def test_odd_dtypes_are_refused(dtype):
    for fields in (as_map(np.zeros(1)), {b"__npgeneric__": True, b"data": 0}):
        with pytest.raises(UserError, match=r"dtype .* is refused"):
            unpack(packed(fields | {b"dtype": dtype}))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (as_map(np.zeros(2)) | {b"shape": [3]}, "needs 24 bytes, not 16"),
        (as_map(np.zeros(2)) | {b"shape": [1]}, "needs 8 bytes, not 16"),
        (as_map(np.zeros(2)) | {b"shape": [2**62, 2**62]}, "bytes, not 16"),
        (as_map(np.zeros(0)) | {b"shape": [0, 2**62, 2**62]}, "not valid"),
        (as_map(np.zeros(2)) | {b"shape": [-1]}, "list of at most 8 sizes"),
        (as_map(np.zeros(2)) | {b"shape": [2.0]}, "list of at most 8 sizes"),
        (as_map(np.zeros([1] * 9)), "list of at most 8 sizes"),
        (as_map(np.zeros(2)) | {b"data": "sixteen letters."}, "not str"),
        (as_map(np.array("a")) | {b"data": b"\xff" * 4}, "not valid Unicode"),
        ({b"__npgeneric__": True, b"dtype": "|u1", b"data": 256}, "cannot hold 256"),
        ({b"__npgeneric__": True, b"dtype": "<f4", b"data": [1]}, "cannot hold"),
        ({1: 2}, "key must be text"),
        (msgpack.ExtType(1, b"x"), "extension"),
    ],
)
def test_a_fault_is_named(value, cause):
    with pytest.raises(UserError, match=cause):
        unpack(packed(value))


def test_nesting_and_the_number_of_values_are_limited():
    assert str(unpack(b"\x91" * MAX_DEPTH + b"\x07")) == "[" * MAX_DEPTH + "7" + "]" * MAX_DEPTH
    assert len(unpack(packed([0] * MAX_VALUES))) == MAX_VALUES
    for data, cause in (
        (b"\x91" * (MAX_DEPTH + 1) + b"\x07", "nested more than 16"),
        (b"\x81" * 100_000, "nested more than 16"),
        (packed([[0] * 100] * 100), "more than 10000 values"),
        (b"\xdd\xff\xff\xff\xff", "more than 10000 values"),
        (b"\x01\x02", "more bytes follow"),
    ):
        with pytest.raises(UserError, match=cause):
            unpack(data)
