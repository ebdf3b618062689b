import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradprobe

from .kit import (
    Apply,
    Attention,
    check,
    check_language_model,
    language_model,
    only,
    verdicts,
)


def along_time(layer):
    return Apply(lambda x, layer: layer(x.mT).mT, layer)


def attend(mask_of):
    def attention(x):
        earlier = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(x, x, x, mask_of(earlier))

    return Apply(attention)


@pytest.mark.parametrize("shape", [(4, 12), (8, 11), (2, 40)])
def test_a_mask_that_is_off_by_one_is_named_at_any_shape(shape):
    assert check_language_model(language_model(), shape=shape) == []
    model = language_model(Attention(), Attention(ahead=1), Attention())
    finding = only(check_language_model(model, shape=shape), "sees-future")
    assert finding.names == ["2"]
    assert "just one position ahead" in finding.message
    assert f"at softmax ({finding.line.file}:" in finding.message
    assert finding.line.file.endswith("kit.py") and "softmax" in finding.line.text


@pytest.mark.parametrize(
    ("layer", "advice"),
    [
        (attend(lambda earlier: ~earlier), "True means 'look'"),
        (attend(lambda earlier: earlier.float()), "is added"),
        (along_time(nn.Conv1d(8, 8, 3, padding=1)), "on the left only"),
        (along_time(nn.BatchNorm1d(8)), "Use LayerNorm"),
        (Apply(lambda x: x - x.mean(1, keepdim=True)), "the time axis"),
    ],
)
def test_each_leak_gets_its_own_advice(layer, advice):
    finding = only(check_language_model(language_model(layer)), "sees-future")
    assert finding.names[0].startswith("1")
    assert advice in finding.message


def test_the_advised_mask_passes():
    assert check_language_model(language_model(attend(lambda earlier: earlier))) == []


def test_time_may_be_the_last_axis():
    causal = nn.Sequential(nn.ZeroPad1d((2, 0)), nn.Conv1d(3, 3, 3))
    findings = check(causal, 4, 3, 9, causal=True)
    assert "targets" in only(findings, "not-checked", "note").message
    findings = check(nn.Conv1d(3, 3, 3, padding=1), 4, 3, 9, causal=True)
    assert verdicts(findings)[0] == ("problem", "sees-future")
    assert "just one position ahead" in findings[0].message


@pytest.mark.parametrize(
    ("shift", "words"), [(0, "not shifted"), (2, "shifted twice"), (-1, "wrong way")]
)
def test_a_wrong_shift_is_named(shift, words):
    findings = check_language_model(language_model(), shift)
    assert words in only(findings, "target-shift").message


def test_targets_that_are_not_the_input_are_not_judged():
    only(check_language_model(language_model(), shift=5), "not-checked", "note")


def test_a_loss_that_is_written_by_hand_is_read_too():
    tokens = torch.randint(11, (4, 9))

    def step(model):
        (-model(tokens).log_softmax(-1).gather(-1, tokens[..., None])).sum().backward()

    only(gradprobe.check(language_model(), step, causal=True), "target-shift")


def test_a_model_that_shifts_its_own_input_needs_no_shifted_targets():
    delay = Apply(lambda x: F.pad(x, (0, 0, 1, -1)))
    assert check_language_model(language_model(delay, Attention()), shift=0) == []


def test_the_targets_show_that_time_comes_first():
    tokens = torch.randint(11, (9, 4))
    model = language_model(Apply(lambda x, layer: layer(x)[0], nn.GRU(8, 8)))

    def step(model):
        logits = model(tokens[:-1]).flatten(0, 1)
        F.cross_entropy(logits, tokens[1:].flatten()).backward()

    assert gradprobe.check(model, step, causal=True) == []
    assert gradprobe.check(model, step) == []


@pytest.mark.parametrize("shape", [(4, 12), (6, 9)])
def test_a_model_may_turn_its_input_to_time_first_and_back(shape):
    inner = language_model(Apply(lambda x, layer: layer(x)[0], nn.GRU(8, 8)))
    model = Apply(lambda tokens, inner: inner(tokens.T).transpose(0, 1), inner)
    assert check_language_model(model, shape=shape) == []
    only(check_language_model(model, shift=0, shape=shape), "target-shift")


def test_an_encoder_and_a_decoder_may_be_given_one_tensor():
    def translate(source, target, encoder, decoder):
        return decoder(target[:, :-1]) + encoder(source).mean(dim=1, keepdim=True)

    tokens = torch.randint(11, (4, 9))

    def step(model):
        F.cross_entropy(model(tokens, tokens).mT, tokens[:, 1:]).backward()

    model = Apply(translate, nn.Embedding(11, 11), language_model())
    assert gradprobe.check(model, step, causal=True) == []
    model.parts[1] = language_model(Attention(ahead=1))
    only(gradprobe.check(model, step, causal=True), "sees-future")


def hugging_face(name, head="AutoModelForCausalLM", **options):
    import transformers

    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(name, **sizes | options)
    return getattr(transformers, head).from_config(config).train()


def check_labels(model, shift=0, padded=slice(-2, None), dtype=torch.long):
    tokens = torch.randint(3, 20, (3, 9))
    mask = torch.ones_like(tokens, dtype=dtype)
    mask[0, padded] = 0
    labels = tokens.roll(-shift, 1).masked_fill(mask == 0, -100)

    def step(model):
        model(labels=labels, attention_mask=mask, input_ids=tokens).loss.backward()

    return gradprobe.check(model, step, causal=True)


@pytest.mark.parametrize(
    "name", [pytest.param("gpt2", marks=pytest.mark.exhaustive), "llama"]
)
def test_a_hugging_face_model_shifts_the_labels_itself(name):
    model = hugging_face(name)
    assert check_labels(model) == []
    model.activation_checkpointing_enable()
    assert "twice" in only(check_labels(model, shift=1), "target-shift").message


@pytest.mark.parametrize("dtype", [torch.long, torch.bool])
def test_padding_on_the_left_is_no_leak_and_no_wrong_gradient(dtype):
    model = hugging_face("llama")
    model.set_attn_implementation("eager")
    assert check_labels(model, padded=slice(0, 3), dtype=dtype) == []
    findings = check_labels(hugging_face("bert"), padded=slice(0, 3), dtype=dtype)
    only(findings, "sees-future")


@pytest.mark.exhaustive
def test_bert_sees_the_future():
    findings = check_labels(hugging_face("bert"))
    assert "layer.0.attention.self" in only(findings, "sees-future").names[0]


@pytest.mark.exhaustive
def test_a_decoder_may_see_all_of_the_encoders_input():
    sizes = {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    assert check_labels(hugging_face("t5", "AutoModelForSeq2SeqLM", **sizes)) == []
