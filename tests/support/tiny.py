"""Real architectures and processors at tiny size, with random weights, built offline."""

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'video' %}VIDEO{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_TEMPLATE = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>").replace(
    "VIDEO", "<|vision_start|><|video_pad|><|vision_end|>"
)
VOCABULARY = 288
"""More output rows than tokens, as Qwen has."""
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": 256,
    "pad_token_id": 256,
}
VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def tokenizer(*special):
    """256 bytes and the special tokens. Pad is EOS, and the template ends a turn with another token."""
    vocab = {character: index for index, character in enumerate(sorted(ByteLevel.alphabet()))}
    result = tf.Qwen2Tokenizer(vocab=vocab | {"<|endoftext|>": 256}, merges=[])
    result.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>", *special]})
    return result


def _text(config):
    words = tokenizer()
    words.chat_template = TEMPLATE
    return tf.AutoModelForCausalLM.from_config(config), words


def _qwen_ids(words):
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    return dict(zip(names, words.convert_tokens_to_ids(QWEN_TOKENS), strict=True))


def qwen2_5_vl(**text):
    words = tokenizer(*QWEN_TOKENS)
    sizes = {"size": {"shortest_edge": 28 * 28, "longest_edge": 1024 * 1024}}
    images, videos = tf.Qwen2VLImageProcessor(**sizes), tf.Qwen2VLVideoProcessor(**sizes)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    config = tf.Qwen2_5_VLConfig(
        text_config=TEXT | {"rope_parameters": rope} | text,
        vision_config=vision | {"fullatt_block_indexes": [1], "window_size": 56, "initializer_range": 0.1},
        tie_word_embeddings=True,
        **_qwen_ids(words),
    )
    processor = tf.Qwen2_5_VLProcessor(images, words, videos, chat_template=QWEN_TEMPLATE)
    return tf.Qwen2_5_VLForConditionalGeneration(config), processor


def qwen3_vl():
    words = tokenizer(*QWEN_TOKENS)
    sizes = {"size": {"shortest_edge": 32 * 32, "longest_edge": 256 * 256}, "patch_size": 16}
    images, videos = tf.Qwen2VLImageProcessor(**sizes), tf.Qwen3VLVideoProcessor(**sizes)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    config = tf.Qwen3VLConfig(
        text_config=TEXT | {"head_dim": 8, "rope_parameters": rope},
        vision_config=vision
        | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16, "initializer_range": 0.1},
        **_qwen_ids(words),
    )
    processor = tf.Qwen3VLProcessor(images, words, videos, chat_template=QWEN_TEMPLATE)
    return tf.Qwen3VLForConditionalGeneration(config), processor


def idefics3():
    words = tokenizer("<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>")
    images = tf.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    config = tf.Idefics3Config(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION | {"image_size": 16, "patch_size": 4, "initializer_range": 0.1},
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=256,
    )
    processor = tf.Idefics3Processor(images, words, image_seq_len=4, chat_template=TEMPLATE.replace("IMAGE", "<image>"))
    return tf.Idefics3ForConditionalGeneration(config), processor


def llava():
    words = tokenizer("<image>")
    config = tf.LlavaConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8},
        image_token_id=words.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16),
        words,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE.replace("IMAGE", "<image>"),
    )
    return tf.LlavaForConditionalGeneration(config), processor


def paligemma():
    """Its prompt attends in both directions, and it takes no prompt without an image."""
    words = tokenizer("<image>")
    words.add_special_tokens({"bos_token": "<|im_start|>"})
    processor = tf.PaliGemmaProcessor(
        tf.SiglipImageProcessor(size={"height": 16, "width": 16}, image_seq_length=4), words
    )
    config = tf.PaliGemmaConfig(
        text_config=TEXT | {"model_type": "gemma", "head_dim": 8, "vocab_size": len(processor.tokenizer)},
        vision_config=VISION
        | {"model_type": "siglip_vision_model", "image_size": 16, "patch_size": 8, "vision_use_head": False},
        image_token_index=processor.image_token_id,
        projection_dim=32,
    )
    return tf.PaliGemmaForConditionalGeneration(config), processor


GPT = {key: TEXT[key] for key in ("vocab_size", "initializer_range", "bos_token_id", "eos_token_id", "pad_token_id")}
BUILDERS = {
    "llama": lambda: _text(tf.LlamaConfig(**TEXT, tie_word_embeddings=True, attention_dropout=0.3)),
    "gpt2": lambda: _text(tf.GPT2Config(**GPT, n_embd=32, n_layer=2, n_head=4, n_positions=96)),
    "qwen3_moe": lambda: _text(
        tf.Qwen3MoeConfig(**TEXT, head_dim=8, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    ),
    "mistral": lambda: _text(tf.MistralConfig(**TEXT, head_dim=8, sliding_window=8)),
    "gemma2": lambda: _text(tf.Gemma2Config(**TEXT, head_dim=8, sliding_window=8, final_logit_softcapping=3.0)),
    "granite": lambda: _text(tf.GraniteConfig(**TEXT, logits_scaling=2.0)),
    "bloom": lambda: _text(tf.BloomConfig(**GPT, hidden_size=32, n_layer=2, n_head=4)),
    "lfm2": lambda: _text(tf.Lfm2Config(**TEXT, layer_types=["conv", "full_attention"])),
    "mamba": lambda: _text(tf.MambaConfig(**GPT, hidden_size=32, num_hidden_layers=2, state_size=4)),
    "falcon": lambda: _text(tf.FalconConfig(**GPT, hidden_size=32, num_hidden_layers=2, num_attention_heads=4)),
    "paligemma": paligemma,
    "qwen2_5_vl": qwen2_5_vl,
    "qwen3_vl": qwen3_vl,
    "idefics3": idefics3,
    "llava": llava,
}
ADAPTERS = dict.fromkeys(BUILDERS, "causal_lm") | {
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "vlm",
    "idefics3": "vlm",
    "llava": "vlm",
    "paligemma": "vlm",
}


def save(name, folder, dtype=torch.float32):
    torch.manual_seed(0)
    model, processor = BUILDERS[name]()
    # None of this may shape a rollout.
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=1.5, no_repeat_ngram_size=1)
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def picture(seed, size=(56, 56)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))
