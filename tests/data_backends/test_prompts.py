import base64
import json

import av
import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from tests.support import tiny
from tests.support.files import encoded, layout, read
from tests.support.runs import refusal, rows, train, write_rows
from vla_rl import UserError
from vla_rl.data_backends.generated import Count, Largest

RECORDS = [{"prompt": "Café\u2028?", "answer": "007"}, {"prompt": "Two", "answer": "2"}]


@pytest.fixture
def one_row(tmp_path):
    for seed in range(3):
        tiny.picture(seed).save(tmp_path / f"{seed}.png")
    return lambda row, **settings: read(write_rows(tmp_path / "rows.jsonl", [row]), **settings).training()[0]


def test_every_container_gives_the_same_rows(tmp_path):
    lines = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
    (tmp_path / "plain.jsonl").write_text("\n".join(lines))
    (tmp_path / "windows.jsonl").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    (tmp_path / "wide.jsonl").write_text("\n".join(lines), encoding="utf-16")
    (tmp_path / "array.json").write_text(json.dumps(RECORDS, indent=2))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "table.parquet")
    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "saved")
    sources = [read(path) for path in tmp_path.iterdir()]
    assert [[task.columns for task in data.training()] for data in sources] == [RECORDS] * 6
    assert len({data.fingerprint() for data in sources}) == 1


def test_a_hub_style_dataset_loads_with_its_splits_and_images(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "repo/data").mkdir(parents=True)
    for seed, split in enumerate(("train", "test")):
        records = [{"problem": split, "image": tiny.picture(seed)}]
        datasets.Dataset.from_list(records).to_parquet(tmp_path / f"repo/data/{split}-00000-of-00001.parquet")
    data = read(tmp_path / "repo", val_split="test")
    assert [task.observation.text for task in (data.training()[0], data.held_out()[0])] == ["train", "test"]
    assert data.held_out()[0].observation.images == [tiny.picture(1)]
    with pytest.raises(UserError, match="split 'dev'"):
        read(tmp_path / "repo", split="dev")
    with pytest.raises(UserError, match=r"data\.path=nobody/nothing"):
        read("nobody/nothing")


@pytest.mark.parametrize(
    ("row", "parts", "seeds"),
    [
        ({"prompt": "What?", "images": ["0.png", "1.png"]}, ["IMAGE", "IMAGE", "What?"], [0, 1]),
        ({"prompt": "A<image>B<image>", "images": ["0.png", "1.png"]}, ["A", "IMAGE", "B", "IMAGE"], [0, 1]),
        ({"prompt": "<image2>or<image1>", "images": ["0.png", "1.png"]}, ["IMAGE", "or", "IMAGE"], [1, 0]),
        ({"question": "A<image1>B<image2>", "image": "2.png"}, ["A", "IMAGE", "B"], [2]),
        ({"prompt": "The <image> tag", "images": None}, ["The <image> tag"], []),
        (
            {"prompt": [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}], "image": "0.png"},
            ["S", "IMAGE", "U"],
            [0],
        ),
        (
            {"prompt": [{"role": "user", "content": [{"type": "text", "text": "U"}, {"type": "image", "text": None}]}]}
            | {"image": {"path": "1.png", "bytes": None}},
            ["U", "IMAGE"],
            [1],
        ),
    ],
)
def test_images_go_where_the_row_says(one_row, row, parts, seeds):
    observation = one_row(row).observation
    assert (layout(observation), observation.images) == (parts, [tiny.picture(seed) for seed in seeds])


def test_an_image_can_be_inside_a_message(one_row):
    url = "data:image/png;base64," + base64.b64encode(encoded(tiny.picture(5))).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "image", "image": "0.png"}]
    assert one_row({"messages": [{"role": "user", "content": content}]}).observation.images == [
        *map(tiny.picture, (5, 0))
    ]


def test_the_answer_in_messages_is_hidden_from_the_prompt(one_row):
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "secret"}]
    task = one_row({"messages": messages})
    assert (task.observation.text, task.columns["prompt"]) == ("Q", messages[:1])
    assert [(seen.text, answer) for seen, answer in task.demonstrations] == [("Q", "secret")]


@pytest.mark.parametrize(
    "completion", ["last", {"role": "assistant", "content": "last"}, [{"role": "assistant", "content": "last"}]]
)
def test_with_a_completion_only_the_completion_is_taught(one_row, completion):
    turns = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    task = one_row({"prompt": turns, "completion": completion})
    assert [(len(seen.messages), answer) for seen, answer in task.demonstrations] == [(3, "last")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "Hi"}, "data.columns=.* to one of text"),
        ({"prompt": " "}, "empty"),
        ({"prompt": {"a": 3}}, "text or a list of messages"),
        ({"prompt": [{"role": "robot", "content": "x"}]}, "role"),
        ({"prompt": "Hi", "image": "9.png"}, "no file .*9.png"),
        ({"prompt": "Hi", "image": "https://example.org/a.png"}, "not fetched"),
        ({"prompt": "Hi", "picture": "0.png"}, "column 'picture'"),
        ({"prompt": "Hi", "image_path": "elsewhere/1.jpg"}, "column 'image_path'"),
        ({"prompt": "Hi", "image_url": "https://example.org/1?w=3"}, "column 'image_url'"),
        ({"prompt": "Hi", "tools": [{"type": "function"}]}, "tools must be a list"),
        ({"prompt": "a \ud83d b"}, "half a character"),
        ({"prompt": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "<think>"}]}, "ends with an"),
        ({"prompt": "Hi", "audio": "speech.flac"}, "column 'audio'"),
        ({"prompt": "<image>", "images": ["0.png", "1.png"]}, "has 2 image"),
        ({"prompt": "<image><image>", "image": "0.png"}, "has 1 image"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "has 0 image"),
        ({"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}, "a part must be"),
    ],
)
def test_a_bad_row_is_named_with_its_line(one_row, row, expected):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: .*{expected}"):
        one_row(row)


def test_another_media_column_can_be_shown_or_kept_for_rewards(one_row):
    row = {"prompt": "Hi", "picture": "0.png"}
    assert one_row(row, columns={"image": "picture"}).observation.images == [tiny.picture(0)]
    assert one_row(row, reward_columns=["picture"]).columns["picture"] == "0.png"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n{"prompt": "c"}', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "caf\xc3\xa9"}\n{"prompt": "caf\xe9"}', "line 2 is not UTF-8"),
        ("a.jsonl", b'"a"', "line 1: a row must be an object"),
        ("a.jsonl", b"", "no rows"),
        ("a.parquet", b"PAR1 cut short", "not a whole Parquet file"),
        ("a.xlsx", b"", "cannot read '.xlsx'"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{expected}"):
        read(tmp_path / name)


def test_sft_refuses_a_row_with_no_answer_before_any_model_is_read(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}, {"prompt": "c", "reply": "d"}])
    message = refusal("train", "adapter=causal_lm", "adapter.model=./none", "trainer=sft", f"data.path={data}")
    assert "line 2" in message and "data.columns='{completion: NAME}'" in message


def test_held_out_rows_are_not_trained_on(tmp_path):
    data = read(write_rows(tmp_path / "rows.jsonl", [{"prompt": str(n)} for n in range(10)]), holdout=3)
    training, held_out = ({task.observation.text for task in part} for part in (data.training(), data.held_out()))
    assert (len(training), len(held_out), len(training | held_out)) == (7, 3, 10)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"val_split": "test"}, "no split 'test'"),
        ({"val_split": "train"}, "are the training rows"),
        ({"columns": {"image": "imgg"}}, "imgg"),
    ],
)
def test_settings_that_do_not_fit_the_file_are_refused(tmp_path, settings, expected):
    with pytest.raises(UserError, match=expected):
        read(write_rows(tmp_path / "rows.jsonl", RECORDS), **settings)


def test_a_reward_s_column_must_be_in_the_held_out_file_too(tmp_path):
    files = [write_rows(tmp_path / "a.jsonl", RECORDS), write_rows(tmp_path / "b.jsonl", [{"prompt": "Q"}])]
    settings = ["adapter=causal_lm", "adapter.model=./none", f"data.path={files[0]}", f"data.val_path={files[1]}"]
    assert "needs the column 'answer'" in refusal("train", *settings, "reward=number")


def write_video(path, seconds):
    """Ten frames a second, each as bright as twice its number."""
    with av.open(str(path), "w") as movie:
        stream = movie.add_stream("mpeg4", rate=10, width=64, height=64, pix_fmt="yuv420p")
        for number in range(10 * seconds):
            movie.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 64), (2 * number,) * 3))))
        movie.mux(stream.encode())


@pytest.mark.parametrize(("limit", "fps"), [(32, 2.0), (8, 1.0), (5, 0.5)])
def test_a_video_is_sampled_evenly_to_its_end(tmp_path, one_row, limit, fps):
    write_video(tmp_path / "clip.mp4", seconds=8)
    (video,) = one_row({"prompt": "What?", "video": "clip.mp4"}, video_frames=limit).observation.videos
    assert video.fps == fps
    assert [frame.getpixel((9, 9))[0] / 20 for frame in video.frames] == pytest.approx(
        np.arange(0, 8, 1 / fps), abs=0.2
    )


def test_qwen_trains_on_a_video_file(tmp_path, model, mixed_rows):
    write_video(tmp_path / "clip.mp4", seconds=2)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "What?", "video": "clip.mp4"}])
    settings = [*model("qwen2_5_vl"), *mixed_rows, f"data.path={data}", "lora.rank=0", "rollout.groups=1", "steps=1"]
    (row,) = rows(train(tmp_path / "run", *settings))
    assert row["grad_norm/vision"] > 0 and row["logprob_gap"] < 1e-4


@pytest.mark.parametrize("task", [Largest, Count])
def test_generated_tasks_hold_out_other_problems(task):
    data = task(task.Config(**({"numbers": 2} if task is Largest else {"most": 1, "image_size": 28})))
    training, held_out = (
        {(one.observation.text, *(image.tobytes() for image in one.observation.images)) for one in part[:1500]}
        for part in (data.training(), data.held_out())
    )
    assert len(held_out) > 100 and not training & held_out


def test_the_count_task_s_answer_is_what_the_image_shows():
    for task in Count(Count.Config()).held_out()[:20]:
        colour = Image.new("RGB", (1, 1), task.observation.text.split()[2]).getpixel((0, 0))
        centres = [task.observation.images[0].getpixel((x, y)) for x in range(32, 256, 64) for y in range(32, 256, 64)]
        assert centres.count(colour) == int(task.columns["answer"])
