"""A robot's cameras are not cut into tiles unless that is asked for."""

import pytest

from tests.support.robots import HEADS, robot, seen_by
from tests.support.runs import command, policy_for, train

ARM = robot()
ASKED = "adapter.processor.do_image_splitting"


def tiles(*settings, robots=(ARM,)):
    adapter = policy_for(*settings, robots=robots).adapter
    return adapter.read(seen_by(ARM), None).prompt.media["pixel_values"].shape[1]


def test_only_a_robot_s_backbone_gets_the_default(model_folder, model):
    settings = [*HEADS["flow"], f"adapter.model={model_folder('idefics3')}"]
    assert (tiles(*settings), tiles(*settings, "adapter.processor.image_seq_len=4")) == (1, 1)
    assert tiles(*settings, f"{ASKED}=true") == 5
    assert policy_for(*model("idefics3")).adapter.processor.image_processor.do_image_splitting


@pytest.mark.parametrize(("given", "expected"), [([], 1), ([f"{ASKED}=true"], 5)])
def test_an_export_sees_as_its_run_did(tmp_path, rail_data, model_folder, given, expected):
    settings = [*HEADS["flow"], f"adapter.model={model_folder('idefics3')}", *given, "batch_size=2", "steps=1"]
    run = train(tmp_path, "trainer=sft", f"data.path={rail_data}", *settings)
    export = ["adapter=flow", f"adapter.model={run / 'model'}"]
    inputs = [f"data.path={rail_data}", "data.episodes=[0]"]
    assert tiles(*export, robots=()) == expected
    assert command("predict", *export, *inputs) == command("predict", f"run={run}", *inputs)
