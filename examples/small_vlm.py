"""Writes a Qwen2.5-VL with random weights that is small enough to learn `env=grid` on a CPU.

python examples/small_vlm.py runs/small-vlm
"""

import sys

import torch
import transformers as tf

from vla_rl.envs.grid import Grid, GridConfig

MEDIA = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def save(folder, width=128):
    """Its tokenizer knows the grid's words, and spells any others in bytes."""
    texts = [Grid(GridConfig()).reset(0).text, "up", "down", "left", "right", "Make one move."]
    special = ["<|system|>", "<|user|>", "<|assistant|>", *MEDIA]
    tokenizer = tf.Qwen2Tokenizer().train_new_from_iterator(texts, 400, new_special_tokens=special, show_progress=False)
    sizes = {"size": {"shortest_edge": 28 * 28, "longest_edge": 448 * 448}}
    # With the white floor near 0, what stands on it is not drowned out.
    images = tf.Qwen2VLImageProcessor(**sizes, image_mean=[0.97] * 3, image_std=[0.5] * 3)
    videos = tf.Qwen2VLVideoProcessor(**sizes)
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    config = tf.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_hidden_layers": 2,
            "num_attention_heads": width // 32,
            "num_key_value_heads": width // 32,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 4, 4]},
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
        },
        vision_config={
            "depth": 1,
            "hidden_size": width // 2,
            "intermediate_size": width,
            "num_heads": 2,
            "out_hidden_size": width,
            "fullatt_block_indexes": [0],
        },
        **dict(zip(names, tokenizer.convert_tokens_to_ids(MEDIA), strict=True)),
    )
    torch.manual_seed(0)
    tf.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(folder)
    tf.Qwen2_5_VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE).save_pretrained(folder)


if __name__ == "__main__":
    save(sys.argv[1])
