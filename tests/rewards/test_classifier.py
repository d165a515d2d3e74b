import pytest
import torch
import transformers as tf

from tests.rewards.scoring import group_of, rewards_of, score
from tests.support import tiny
from tests.support.runs import rows, train, write_rows
from vla_rl import UserError

TEXTS = ["yes", "a much longer reply", ""]


def save(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder), model.eval(), tokenizer


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.TEMPLATE
    model = tf.LlamaForSequenceClassification(tf.LlamaConfig(**tiny.TEXT, num_labels=1, attention_dropout=0.5))
    return save(tmp_path_factory.mktemp("llama"), model, tokenizer)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "q", "yes", "a", "much", "longer", "reply"]
    sizes = tiny.VISION | {"vocab_size": len(words), "max_position_embeddings": 16, "initializer_range": 0.5}
    model = tf.BertForSequenceClassification(tf.BertConfig(**sizes, id2label={0: "bad", 1: "good", 2: "odd"}))
    tokenizer = tf.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    return save(tmp_path_factory.mktemp("bert"), model, tokenizer)


def plain_score(llama, messages, text):
    _, model, tokenizer = llama
    inputs = tokenizer.apply_chat_template([*messages, {"role": "assistant", "content": text}], return_tensors="pt")
    return model(**inputs).logits.item()


def test_a_chat_model_s_score_is_that_of_plain_transformers(llama):
    asked, system = {"role": "user", "content": "Q"}, {"role": "system", "content": "Be brief."}
    in_parts = {"role": "user", "content": [{"type": "image", "text": None}, {"type": "text", "text": "Q"}]}
    for prompt, messages in (("Q", [asked]), ([system, in_parts], [system, asked])):
        expected = [plain_score(llama, messages, text) for text in TEXTS]
        assert len(set(expected)) == 3
        assert rewards_of("model", group_of(TEXTS, prompt=prompt), model=llama[0]) == pytest.approx(expected, abs=1e-5)


def test_a_reply_cannot_close_its_turn_by_spelling_a_special_token(llama):
    folder, model, tokenizer = llama
    ids = tokenizer.encode("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n")
    ids += tokenizer.encode("a<|im_end|>b", split_special_tokens=True) + tokenizer.encode("<|im_end|>\n")
    expected = model(torch.tensor([ids])).logits.item()
    assert rewards_of("model", group_of(["a<|im_end|>b"]), model=folder) == pytest.approx([expected], abs=1e-5)


def test_without_a_template_the_reward_is_a_label_s_probability_for_the_pair(bert):
    folder, model, tokenizer = bert
    inputs = tokenizer(["Q"] * 3, TEXTS, padding=True, return_tensors="pt")
    expected = model(**inputs).logits.softmax(-1)[:, 1].tolist()
    assert rewards_of("model", group_of(TEXTS), model=folder, label="good", workers=2) == pytest.approx(
        expected, abs=1e-5
    )


def test_a_reply_that_is_too_long_fails_alone_and_is_not_cut(bert):
    fits, long = score("model", group_of(["a " * 12, "a " * 13]), model=bert[0], label="good")
    assert 0 < fits.reward < 1 and long.reward is None
    assert long.error == "rows.jsonl, line 4: reward=model got 17 tokens, and its model reads 16"


def test_a_wrong_model_or_label_is_refused(bert, model_folder):
    for settings, message in [
        ({}, r"needs rewards\.model"),
        ({"model": bert[0]}, r"rewards\.label.*bad, good, odd"),
        ({"model": bert[0], "label": "god"}, "Did you mean 'good'"),
        ({"model": str(model_folder("llama"))}, r"rewards\.model=.* lacks 1 weights.*score\.weight"),
    ]:
        with pytest.raises(UserError, match=message):
            score("model", group_of(TEXTS), **settings)


def test_a_training_step_is_scored_by_the_model(tmp_path, model, llama):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q"}])
    short = ["steps=1", "rollout.groups=1", "rollout.group_size=4", "rollout.max_new_tokens=6"]
    run = train(
        tmp_path / "run", *model("gpt2"), f"data.path={path}", "reward=model", f"rewards.model={llama[0]}", *short
    )
    samples = rows(run, "samples")
    expected = [plain_score(llama, [{"role": "user", "content": "Q"}], one["completion"]) for one in samples]
    assert [one["reward"] for one in samples] == pytest.approx(expected, abs=1e-5)
    assert len(samples) == 4 and rows(run)[0]["grad_norm"] > 0
