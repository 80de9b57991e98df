"""`TemperatureScaler.fold` and `fold_`."""

import copy
import json
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from support.language_models import build_pretrained_model
from torch import nn

from tempscale_torch import AdaptiveScaler, CalibrationWarning, TemperatureScaler, load_scaler

transformers = pytest.importorskip("transformers")
TEMPERATURE = 1.7
INPUT_IDS = torch.randint(3, 50, (2, 6), generator=torch.Generator().manual_seed(0))


def fold_copy(model, *args, logits_key="logits", **kwargs):
    scaler = TemperatureScaler(model, temperature=TEMPERATURE, logits_key=logits_key)
    return scaler.fold(*args, **kwargs)


def assert_calibrated(folded, model, *args):
    torch.testing.assert_close(folded(*args), model(*args) / TEMPERATURE)


def build_classifier():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


class TwoHeadModel(nn.Module):
    def __init__(self, combine_heads):
        super().__init__()
        self.body, self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 3), nn.Linear(8, 3)
        self.combine_heads = combine_heads

    def forward(self, inputs):
        hidden = self.body(inputs).tanh()
        return self.combine_heads(self.first(hidden), self.second(hidden))


class CustomModel(nn.Module):
    """A body and a head, with further `members` that `compute_logits(self, hidden)` may use."""

    def __init__(self, compute_logits=lambda model, hidden: model.head(hidden), **members):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 3)
        self.compute_logits = compute_logits
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, inputs):
        return self.compute_logits(self, self.body(inputs).tanh())


def test_fold_keeps_class_and_mode_and_shares_no_storage():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.Flatten(), nn.Linear(32, 5)
    model, images = nn.Sequential(*layers), torch.randn(2, 3, 4, 4)
    original_state = copy.deepcopy(model.state_dict())
    folded = fold_copy(model, images)
    assert type(folded) is nn.Sequential and folded.training and model.training
    assert not folded[4]._forward_hooks
    assert_calibrated(folded.eval(), model.eval(), 2 * images)
    for tensor in folded.state_dict().values():
        tensor.add_(1)
    torch.testing.assert_close(model.state_dict(), original_state, rtol=0, atol=0)


@pytest.mark.parametrize("is_inference_model", [False, True])
def test_fold_in_place_preserves_scaler_output_and_other_storage(is_inference_model):
    with torch.inference_mode(is_inference_model):
        model, inputs = build_classifier(), torch.randn(5, 4)
    scaler = TemperatureScaler(model, temperature=TEMPERATURE)
    body_address, head_weight = model[0].weight.data_ptr(), model[2].weight
    with torch.no_grad():
        expected = scaler(inputs)
        assert scaler.fold_(inputs) is model and scaler.temperature == 1
        torch.testing.assert_close([model(inputs), scaler(inputs)], [expected] * 2)
    assert model[0].weight.data_ptr() == body_address and model[2].weight is head_weight


@pytest.mark.parametrize(
    ("build_model", "dtype"),
    [
        (lambda: TwoHeadModel(lambda first, second: (first + second).tanh()), torch.float32),
        (lambda: CustomModel(second_head=nn.Linear(8, 5)), torch.float32),
        (build_classifier, torch.bfloat16),
    ],
)
def test_failed_fold_in_place_changes_nothing(build_model, dtype):
    scaler = TemperatureScaler(build_model().to(dtype), temperature=TEMPERATURE)
    original_state, attribute_names = copy.deepcopy(scaler.state_dict()), set(vars(scaler.model))
    with pytest.raises((ValueError, CalibrationWarning)), warnings.catch_warnings(action="error"):
        scaler.fold_(torch.randn(5, 4, dtype=dtype))
    torch.testing.assert_close(scaler.state_dict(), original_state, rtol=0, atol=0)
    assert set(vars(scaler.model)) == attribute_names


@pytest.mark.parametrize(
    "combine_heads",
    [
        lambda first, second: first + second,
        lambda first, second: torch.cat([first, second], 1),
        lambda first, second: first.masked_fill(second > 0.2, -torch.inf),
        lambda first, second: first * second.sigmoid(),
        lambda first, second: first.where(torch.arange(len(first))[:, None] % 2 == 0, second),
    ],
    ids=["sum", "concatenation", "mask", "gate", "both branches"],
)
def test_combined_heads_are_calibrated(combine_heads):
    model, inputs = TwoHeadModel(combine_heads), torch.randn(50, 4)
    assert_calibrated(fold_copy(model, inputs[:30]), model, inputs)


def test_logits_key_selects_the_only_scaled_head():
    model = TwoHeadModel(lambda first, second: {"out": first, "aux": second})
    inputs = torch.randn(5, 4)
    expected = model(inputs) | {"out": model(inputs)["out"] / TEMPERATURE}
    torch.testing.assert_close(fold_copy(model, inputs, logits_key="out")(inputs), expected)


def select_branch(model, hidden):
    return torch.where(hidden[:, :1] < 2, model.head(hidden), model.extra(hidden))


def blend_branches(model, hidden):
    gate = (hidden[:, :1] < 2).float()
    return gate * model.head(hidden) + (1 - gate) * model.extra(hidden)


def assign_branch(model, hidden):
    logits, is_selected = model.head(hidden), hidden[:, 0] > 2
    logits[is_selected] = model.extra(hidden[is_selected])
    return logits


def add_group_prior(model, hidden):
    return model.head(hidden) + model.extra(torch.zeros(len(hidden), dtype=torch.long))


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: CustomModel(extra=nn.Linear(8, 5)),
        lambda: CustomModel(extra=nn.Linear(8, 3)),
        lambda: CustomModel(extra=nn.ModuleDict({"german": nn.Sequential(nn.Linear(8, 5))})),
        lambda: CustomModel(extra=nn.Parameter(torch.ones(3))),
        lambda: CustomModel(extra=nn.Buffer(torch.ones(3))),
        lambda: CustomModel(select_branch, extra=nn.Linear(8, 3)),
        lambda: CustomModel(blend_branches, extra=nn.Linear(8, 3)),
        lambda: CustomModel(assign_branch, extra=nn.Linear(8, 3)),
        lambda: CustomModel(add_group_prior, extra=nn.Embedding(4, 3, padding_idx=0)),
        lambda: CustomModel(
            lambda model, hidden: [model.head(hidden), model.extra(hidden)][0],
            extra=nn.Linear(8, 5),
        ),
    ],
)
def test_possible_head_that_the_example_misses_is_named(build_model):
    with pytest.raises(ValueError, match="'extra[^']*' does not affect the logits of the example"):
        fold_copy(build_model(), torch.randn(5, 4))


def test_unused_head_with_a_shared_body_is_named():
    model = CustomModel()
    model.extra = nn.Sequential(model.body, nn.Linear(8, 5))
    with pytest.raises(ValueError, match="'extra.1.weight' does not affect"):
        fold_copy(model, torch.randn(5, 4))


def route_to_experts(model, hidden):
    expert_indices, output = model.router(hidden).argmax(1), torch.zeros_like(hidden)
    for index in expert_indices.unique().tolist():
        output[expert_indices == index] = model.experts[index](hidden[expert_indices == index])
    return model.head(output.tanh())


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: CustomModel(
            route_to_experts,
            router=nn.Linear(8, 4),
            experts=nn.ModuleList(nn.Linear(8, 8) for _ in range(4)),
        ),
        lambda: CustomModel(pooler=nn.Linear(8, 8)),
        lambda: CustomModel(criterion=nn.CrossEntropyLoss(torch.ones(3))),
        lambda: CustomModel(offset=nn.Parameter(torch.zeros(3))),
        lambda: CustomModel(
            lambda model, hidden: model.head(model.encoder(hidden[:, None])[:, 0]),
            encoder=nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
        ),
    ],
    ids=["experts", "pooler", "loss", "zero offset", "attention"],
)
def test_unused_tensors_that_produce_no_logits_are_accepted(build_model):
    model, inputs = build_model().eval(), 3 * torch.randn(50, 4)
    assert_calibrated(fold_copy(model, inputs[:1]), model, inputs)


@pytest.mark.parametrize(
    "transform",
    [
        lambda logits: 30 * (logits / 30).tanh(),
        lambda logits: logits.clamp(-100, 100),
        lambda logits: logits.log_softmax(1),
        lambda logits: 16 * nn.functional.normalize(logits),
        lambda logits: logits + 0.5,
    ],
)
def test_nonproportional_logits_are_rejected(transform):
    model = CustomModel(lambda model, hidden: transform(model.head(hidden)))
    with pytest.raises(ValueError, match="not proportional.*generation_config.temperature"):
        fold_copy(model, torch.randn(2, 4))


def test_soft_capped_gemma_is_rejected():
    options = {"num_key_value_heads": 1, "head_dim": 8, "attn_logit_softcapping": None}
    model = build_pretrained_model("Gemma2ForCausalLM", tie_word_embeddings=False, **options)
    with pytest.raises(ValueError, match="capped"):
        fold_copy(model, INPUT_IDS)


@pytest.mark.filterwarnings("ignore")
def test_quantized_head_is_rejected():
    quantized = torch.ao.quantization.quantize_dynamic(CustomModel(), {"head"})
    with pytest.raises(ValueError, match="Fold before quantizing"):
        fold_copy(quantized, torch.randn(2, 4))


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="all 0"):
        fold_copy(nn.Linear(4, 2, bias=False), torch.zeros(2, 4))
    with pytest.raises(ValueError, match="one example call"):
        fold_copy(build_classifier())
    with pytest.raises(ValueError, match=r"fold\(\*\*batch\)"):
        fold_copy(build_pretrained_model("GPT2LMHeadModel"), {"input_ids": INPUT_IDS})
    with pytest.raises(ValueError, match="needs a model"):
        fold_copy(None, torch.ones(2))
    with pytest.raises(AttributeError, match="load_scaler"):
        AdaptiveScaler(nn.Linear(2, 2)).fold(torch.ones(2))


if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript.

    def test_script_module_is_rejected():
        with pytest.raises(ValueError, match="scripted"):
            fold_copy(torch.jit.script(build_classifier()), torch.randn(2, 4))


def test_head_that_also_produces_boxes_is_rejected():
    model = TwoHeadModel(lambda first, second: {"logits": first[:, :2], "boxes": first[:, 2:]})
    with pytest.raises(ValueError, match="change its output 'boxes'"):
        fold_copy(model, torch.randn(5, 4))


def test_derived_and_random_outputs_may_change():
    def compute_outputs(model, hidden):
        logits = model.head(hidden)
        probs = logits.softmax(1)
        return {
            "logits": logits,
            "probs": probs,
            "confidence": probs.amax(1),
            "noise": torch.randn(5),
        }

    model, inputs = CustomModel(compute_outputs), torch.randn(5, 4)
    expected = (model(inputs)["logits"] / TEMPERATURE).softmax(1)
    torch.testing.assert_close(fold_copy(model, inputs)(inputs)["probs"], expected)


def test_small_summed_head_is_scaled_in_bfloat16():
    model = TwoHeadModel(lambda first, second: 0.04 * first + second).bfloat16()
    with pytest.warns(CalibrationWarning, match="rounded"):
        folded = fold_copy(model, torch.randn(50, 4).bfloat16())
    torch.testing.assert_close(folded.first.weight, model.first.weight / TEMPERATURE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_warning_states_the_rounding_error(dtype):
    model, inputs = build_classifier().to(dtype), torch.randn(9, 4, dtype=dtype)
    with pytest.warns(CalibrationWarning, match=f"rounded to {dtype}.*by up to") as records:
        folded = fold_copy(model, inputs)
    error = (folded(inputs).double() - model(inputs).double() / TEMPERATURE).abs().max().item()
    assert f"{error:.2g}" in str(records[0].message) and records[0].filename == __file__


@pytest.mark.parametrize(
    ("class_name", "config_options"),
    [
        ("BertForTokenClassification", {}),
        ("BertForQuestionAnswering", {}),
        ("BertForMaskedLM", {}),
        ("LlamaForCausalLM", {"tie_word_embeddings": True}),
        ("LlamaForCausalLM", {"tie_word_embeddings": False}),
        ("GemmaForCausalLM", {"num_key_value_heads": 2, "head_dim": 8}),
        ("MixtralForCausalLM", {"num_key_value_heads": 2, "num_local_experts": 32}),
        ("GPT2LMHeadModel", {}),
    ],
)
def test_fold_survives_save_pretrained(class_name, config_options, tmp_path):
    model = build_pretrained_model(class_name, initializer_range=0.02, **config_options)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    fold_copy(model, input_ids=INPUT_IDS).save_pretrained(tmp_path)
    actual = type(model).from_pretrained(tmp_path)(INPUT_IDS.flip(1))
    expected = {
        key: logits / TEMPERATURE
        for key, logits in model(INPUT_IDS.flip(1)).items()
        if key.endswith("logits")
    }
    assert expected
    torch.testing.assert_close({key: actual[key] for key in expected}, expected)


@pytest.mark.parametrize("task_type", ["SEQ_CLS", None])
def test_lora_model_is_saved_with_its_temperature_or_raises(task_type, tmp_path):
    peft = pytest.importorskip("peft")
    base_model = build_pretrained_model("BertForSequenceClassification", initializer_range=0.5)
    targets = ["query"] if task_type else ["query", "classifier"]
    config = peft.LoraConfig(task_type=task_type, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base_model), config).eval()
    folded = fold_copy(model, input_ids=INPUT_IDS)
    expected = model(input_ids=INPUT_IDS).logits / TEMPERATURE
    if task_type is None:
        with pytest.raises(ValueError, match="merge_and_unload"):
            folded.save_pretrained(tmp_path)
    else:
        folded.save_pretrained(tmp_path)
        loaded = peft.PeftModel.from_pretrained(base_model, tmp_path).eval()
        torch.testing.assert_close(loaded(input_ids=INPUT_IDS).logits, expected)
        assert_load_scaler_rejects(loaded, tmp_path)
    merged = folded.merge_and_unload()
    torch.testing.assert_close(merged(INPUT_IDS).logits, expected)
    assert_load_scaler_rejects(merged, tmp_path)


def assert_load_scaler_rejects(model, directory):
    TemperatureScaler(temperature=TEMPERATURE).save(directory / "scaler.json")
    with pytest.raises(ValueError, match="T = 1.7 is already folded into model"):
        load_scaler(directory / "scaler.json", model)


def test_load_scaler_rejects_a_folded_model(tmp_path):
    folded = fold_copy(build_classifier(), torch.randn(2, 4))
    for model in (folded, pickle.loads(pickle.dumps(folded)), nn.Sequential(folded)):
        assert_load_scaler_rejects(model, tmp_path)
    model = build_pretrained_model("BertForSequenceClassification")
    fold_copy(model, INPUT_IDS).save_pretrained(tmp_path)
    assert_load_scaler_rejects(type(model).from_pretrained(tmp_path), tmp_path)
    assert load_scaler(tmp_path / "scaler.json", model).model is model


def test_constructor_rejects_the_temperature_that_is_already_folded():
    folded = fold_copy(build_classifier(), torch.randn(2, 4))
    with pytest.raises(ValueError, match="T = 1.7 is already folded into model"):
        TemperatureScaler(folded, temperature=1.71)
    assert TemperatureScaler(folded).temperature == 1


def test_scaler_saved_after_an_in_place_fold_rejects_an_unfolded_model(tmp_path):
    scaler, path = TemperatureScaler(build_classifier(), temperature=2), tmp_path / "scaler.json"
    scaler.fold_(torch.randn(2, 4))
    scaler.save(path)
    model = build_classifier()
    with pytest.raises(ValueError, match="saved after T = 2 was folded.*model.folded_temperature"):
        load_scaler(path, model)
    model.folded_temperature = scaler.model.folded_temperature
    assert load_scaler(path, model).temperature == 1


def test_scaler_saved_with_a_folded_model_loads_until_the_next_fold(tmp_path):
    inputs, path = torch.randn(2, 4), tmp_path / "scaler.json"
    scaler = TemperatureScaler(fold_copy(build_classifier(), inputs), temperature=2)
    scaler.save(path)
    torch.testing.assert_close(load_scaler(path, scaler.model)(inputs), scaler(inputs))
    with pytest.raises(ValueError, match="T = 3.4 is already folded"):
        load_scaler(path, scaler.fold_(inputs))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method_name", ["fold", "fold_"])
@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_model_folds_after_mixed_precision_training(library, method_name, tmp_path):
    pytest.importorskip("accelerate")
    model = build_pretrained_model("LlamaForCausalLM", initializer_range=0.3)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, bf16=True, use_cpu=True, save_strategy="no", report_to=[]
    )
    examples = [{"input_ids": row, "labels": row} for row in INPUT_IDS]
    if library == "trl":  # The wrapper that `SFTTrainer` installs.
        pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model)
    transformers.Trainer(model, arguments, train_dataset=examples).train()
    expected = type(model).forward(model.eval(), INPUT_IDS).logits / TEMPERATURE
    folded = getattr(TemperatureScaler(model, temperature=TEMPERATURE), method_name)(INPUT_IDS)
    torch.testing.assert_close(type(model).forward(folded, INPUT_IDS).logits, expected)
    torch.testing.assert_close(folded(INPUT_IDS).logits, expected, rtol=0, atol=0.1)


def test_closure_that_changes_the_logits_needs_fold_in_place():
    model, inputs = build_classifier(), torch.randn(5, 4)
    original_forward = model.forward
    model.forward = lambda inputs: 2 * original_forward(inputs)
    with pytest.raises(ValueError, match="model.forward is overridden.*fold_"):
        fold_copy(model, inputs)
    expected = model(inputs) / TEMPERATURE
    TemperatureScaler(model, temperature=TEMPERATURE).fold_(inputs)
    torch.testing.assert_close(model(inputs), expected)


SERVER_SCRIPT = """
import json, sys
sys.modules["tempscale_torch"] = None
from transformers import pipeline
print(json.dumps(pipeline("text-classification", sys.argv[1], device="cpu")(sys.argv[2:])))
"""


def test_pipeline_serves_calibrated_scores_without_this_package(data_directory, tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    lines = (data_directory / "text/sst2_dev.tsv").read_text(encoding="utf-8").splitlines()[1:97]
    texts, labels = zip(*(line.split("\t") for line in lines), strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(list(texts), padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    scaler = TemperatureScaler(model).fit([(batch, list(map(int, labels)))])
    scaler.fold(**tokenizer("an example", return_tensors="pt")).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    response = subprocess.check_output([sys.executable, "-c", SERVER_SCRIPT, tmp_path, *texts[:8]])
    expected = scaler(**batch).logits[:8].softmax(1).amax(1).tolist()
    assert scaler.temperature > 1.5
    assert [row["score"] for row in json.loads(response)] == pytest.approx(expected, abs=1e-5)


def test_unused_metric_and_template_layer_do_not_prevent_a_fold():
    from torchmetrics.classification import MulticlassAUROC

    model, inputs = nn.Linear(4, 3), torch.randn(5, 4)
    model.auroc = MulticlassAUROC(3, thresholds=10)
    model.encoder_layer = nn.TransformerEncoderLayer(4, 2, 8)
    folded = TemperatureScaler(model, temperature=2).fold(inputs)
    torch.testing.assert_close(folded(inputs), model(inputs) / 2)
