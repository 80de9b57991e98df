import copy
import inspect
import pickle
import sys

import pytest
import torch
from support.samples import build_tiny_gpt
from torch import nn

from tempscale_torch import TemperatureScaler


class TokenClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 5)

    def forward(self, input_ids, attention_mask=None, scale=None):
        return self.embedding(input_ids) * attention_mask[..., None]


def generate_inputs(batch_size, length):
    return {
        "input_ids": torch.randint(30, (batch_size, length)),
        "attention_mask": torch.rand(batch_size, length),
    }


def run_onnx_model(path, inputs):
    """Run in onnxruntime where it has a build for this Python, and else in `onnx.reference`."""
    if sys.version_info < (3, 15):
        from onnxruntime import InferenceSession

        session = InferenceSession(path, providers=["CPUExecutionProvider"])
    else:
        from onnx.reference import ReferenceEvaluator

        session = ReferenceEvaluator(str(path))
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    return torch.tensor(session.run(None, arrays)[0])


@pytest.mark.slow
def test_compiled_and_exported_scalers_match_eager(fitted_scaler):
    inputs = torch.randn(3, 4)
    torch.compiler.reset()
    output = torch.compile(fitted_scaler, fullgraph=True, backend="aot_eager")(inputs)
    torch.testing.assert_close(output, fitted_scaler(inputs))
    output.log_softmax(1)[:, 1].sum().backward()
    assert fitted_scaler.log_temperature.grad.isfinite()
    dynamic_shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(fitted_scaler, (inputs,), dynamic_shapes=dynamic_shapes)
    torch.testing.assert_close(program.module()(inputs[:2]), fitted_scaler(inputs[:2]))


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.onnx
@pytest.mark.slow
def test_exporters_accept_the_dynamic_shapes_of_the_model(fitted_scaler, by_keyword, tmp_path):
    example, test_inputs, path = generate_inputs(3, 4), generate_inputs(5, 7), tmp_path / "m.onnx"
    fitted_scaler.model = TokenClassifier().eval()
    expected = fitted_scaler(**test_inputs)
    args, kwargs = ((), example) if by_keyword else (tuple(example.values()), {})
    shapes = {
        name: {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")} for name in example
    }
    for strict in (False, True):
        module = torch.export.export(
            fitted_scaler, args, kwargs, dynamic_shapes=shapes, strict=strict
        ).module()
        actual = module(**test_inputs) if by_keyword else module(*test_inputs.values())
        torch.testing.assert_close(actual, expected)
    torch.onnx.export(
        fitted_scaler, args, path, kwargs=kwargs, dynamic_shapes=shapes, verbose=False
    )
    torch.testing.assert_close(run_onnx_model(path, test_inputs), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*dynamic_axes")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.onnx
@pytest.mark.slow
def test_both_onnx_exporters_accept_dynamic_axes(dynamo, tmp_path):
    scaler = TemperatureScaler(TokenClassifier(), temperature=2).eval()
    example, test_inputs, path = generate_inputs(3, 4), generate_inputs(5, 7), tmp_path / "m.onnx"
    options = {
        "input_names": list(example),
        "dynamic_axes": {name: {0: "batch", 1: "length"} for name in example},
    }
    torch.onnx.export(scaler, (), path, kwargs=example, dynamo=dynamo, **options)
    torch.testing.assert_close(run_onnx_model(path, test_inputs), scaler.model(**test_inputs) / 2)


def test_copies_have_the_model_signature_and_independent_parameters():
    scaler, inputs = TemperatureScaler(TokenClassifier(), temperature=2), generate_inputs(2, 3)
    for clone in (copy.deepcopy(scaler), pickle.loads(pickle.dumps(scaler))):
        assert inspect.signature(clone.forward) == inspect.signature(scaler.model.forward)
        clone.log_temperature.data.zero_()
        torch.testing.assert_close(clone(**inputs), 2 * scaler(**inputs))


def test_scaler_without_a_model_exports_with_the_keyword_logits():
    scaler, logits = TemperatureScaler(temperature=2), torch.randn(3, 4)
    program = torch.export.export(scaler, (), {"logits": logits})
    for module in (scaler, program.module()):
        torch.testing.assert_close(module(logits=logits), logits / 2)


def test_hugging_face_tools_raise_an_error_that_names_fold(tmp_path):
    transformers = pytest.importorskip("transformers")
    scaler = TemperatureScaler(build_tiny_gpt()[0])
    with pytest.raises(TypeError, match="fold"):
        transformers.Trainer(scaler, transformers.TrainingArguments(tmp_path, use_cpu=True))
    with pytest.raises(AttributeError, match="fold"):
        scaler.save_pretrained(tmp_path)
    with pytest.raises(AttributeError, match="fold"):
        transformers.pipeline("text-generation", scaler, tokenizer=transformers.ByT5Tokenizer())


@pytest.mark.slow
def test_hugging_face_model_compiles_without_graph_breaks():
    model, input_ids = build_tiny_gpt()
    scaler = TemperatureScaler(model, temperature=2)
    with torch.no_grad():
        output = torch.compile(scaler, fullgraph=True, backend="eager")(input_ids, use_cache=False)
        torch.testing.assert_close(output.logits, model(input_ids).logits / 2)
