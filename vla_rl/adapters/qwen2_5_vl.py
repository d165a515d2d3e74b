"""`adapter=qwen2_5_vl`: Qwen2.5-VL, with media resized by qwen-vl-utils as in the model's own recipes."""

from typing import Any

from qwen_vl_utils import fetch_image

from vla_rl.adapters.vlm import VLMAdapter
from vla_rl.config.adapters import Qwen25VLSettings
from vla_rl.errors import UserError
from vla_rl.records import Observation
from vla_rl.text.tokens import Prompt


class Qwen25VLAdapter(Qwen25VLSettings, VLMAdapter):
    def check_model(self, model_config: Any) -> None:
        if model_config.model_type != "qwen2_5_vl":
            raise UserError(
                f"adapter.model={self.config.model} is a {model_config.model_type} model, not Qwen2.5-VL. "
                "Use adapter=vlm or adapter=causal_lm."
            )

    def processor_media(self, observation: Observation) -> dict[str, Any]:
        media = super().processor_media(observation)
        if observation.images:
            processor = self.processor.image_processor
            limits = {"min_pixels": processor.size["shortest_edge"], "max_pixels": processor.size["longest_edge"]}
            resized = [fetch_image({"image": image, **limits}, processor.patch_size) for image in observation.images]
            media |= {"images": [resized], "images_kwargs": {"do_resize": False}}
        return media

    def reward_columns(self, prompt: Prompt) -> dict[str, Any]:
        """Qwen2.5-VL gives coordinates in pixels of the resized image."""
        patch = self.processor.image_processor.patch_size
        grids = prompt.media["image_grid_thw"].tolist() if "image_grid_thw" in prompt.media else []
        return {"model_image_sizes": [(width * patch, height * patch) for _, height, width in grids]}
