"""The Hub's two download functions are replaced by ones that copy from a folder."""

import fnmatch
import shutil
from unittest.mock import MagicMock, create_autospec

import huggingface_hub
import pytest
from huggingface_hub.errors import RemoteEntryNotFoundError

from tests.support.datasets import assert_faithful, build, edit_info, read
from vla_rl import UserError

COMMIT = "c" * 40


class Hub:
    def __init__(self, folder):
        self.remote, self.snapshot, self.revisions = folder / "remote", folder / "snapshots" / COMMIT, []

    def snapshot_download(self, repo_id, *, repo_type, revision, allow_patterns):
        self.revisions.append(revision)
        for name in files(self.remote):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                self.hf_hub_download(repo_id, name, repo_type=repo_type, revision=COMMIT)
        return str(self.snapshot)

    def hf_hub_download(self, repo_id, filename, *, repo_type, revision):
        assert (repo_id, repo_type, revision) == ("lab/demos", "dataset", COMMIT)
        if not (self.remote / filename).is_file():
            raise RemoteEntryNotFoundError("404", response=MagicMock())
        (self.snapshot / filename).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(self.remote / filename, self.snapshot / filename)


def files(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


def offline(*_, **__):
    raise ConnectionError("no route")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    for name in ("snapshot_download", "hf_hub_download"):
        stand_in = create_autospec(getattr(huggingface_hub, name), side_effect=getattr(hub, name))
        monkeypatch.setattr(huggingface_hub, name, stand_in)
    return hub


@pytest.mark.parametrize(
    ("version", "table", "video"),
    [
        ("v2.1", "data/chunk-001/episode_000002.parquet", "videos/chunk-001/observation.images.top/episode_000002.mp4"),
        ("v3.0", "data/chunk-000/file-000.parquet", "videos/observation.images.top/chunk-000/file-001.mp4"),
    ],
)
def test_only_the_chosen_files_are_downloaded_and_only_once(hub, monkeypatch, version, table, video):
    build(hub.remote, version)
    data = read("lab/demos", episodes=[2], cameras=["top"], revision="v1")
    assert_faithful(data, [2], ["top"])
    assert data.training()[0].name == "lab/demos, episode 2, frame 0" and hub.revisions == ["v1"]
    assert [name for name in files(hub.snapshot) if not name.startswith("meta/")] == [table, video]
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    assert_faithful(read("lab/demos", episodes=[2], cameras=["top"]), [2], ["top"])


def test_wrong_templates_and_cameras_without_files(hub):
    edit_info(build(hub.remote, "v2.0"), lambda info: info.update(data_path="data/{episode_index}.parquet"))
    edit_info(hub.remote, lambda info: info["features"].update(side={"dtype": "video"}))
    assert_faithful(read("lab/demos", episodes=[3]), [3])
    assert all("000003" in name for name in files(hub.snapshot) if not name.startswith("meta/"))
    (hub.remote / "videos/chunk-000/observation.images.top/episode_000001.mp4").unlink()
    with pytest.raises(UserError, match="Episode 1 has no video of the camera 'top'"):
        read("lab/demos")


@pytest.mark.parametrize("function", ["snapshot_download", "hf_hub_download"])
def test_a_failed_download_is_not_taken_for_a_missing_file(hub, monkeypatch, function):
    build(hub.remote, cameras=())
    monkeypatch.setattr(huggingface_hub, function, offline)
    with pytest.raises(UserError, match=r"lab/demos is not a folder here.*network.*no route"):
        read("lab/demos")
