"""The serving loop and the GRPO step of docs/sampling.md, on a pretrained model."""

import re
from pathlib import Path

import pytest
import torch

MANUAL_PATH = Path(__file__).parents[2] / "docs/sampling.md"


@pytest.mark.usefixtures("data_directory")  # It also permits model downloads.
def test_examples_give_consistent_log_probs_and_gradients_on_distilgpt2():
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    prompts = ["The capital of France is", "She opened the door and", "In a small town there"]
    input_ids = transformers.AutoTokenizer.from_pretrained(name)(
        prompts, return_tensors="pt"
    ).input_ids
    namespace = {"torch": torch, "lm": model, "input_ids": input_ids, "logits": torch.randn(2, 9)}
    for code in re.findall(r"```python\n(.*?)```", MANUAL_PATH.read_text("utf-8"), re.DOTALL)[:5]:
        exec(code, namespace)

    served_tokens = torch.stack([output.tokens for output in namespace["outputs"]], 1)
    raw_logits = model(torch.cat([input_ids, served_tokens], 1)).logits[:, -9:-1]
    top_log_probs = torch.stack([output.top_log_probs for output in namespace["outputs"]], 1)
    torch.testing.assert_close(
        top_log_probs, raw_logits.log_softmax(-1).topk(5).values, rtol=0, atol=1e-3
    )
    assert torch.equal(served_tokens[0], raw_logits[0].argmax(-1))

    is_completion, expected = namespace["is_completion"], namespace["old_log_probs"]
    torch.testing.assert_close(namespace["log_probs"], expected * is_completion, rtol=0, atol=1e-3)
    torch.testing.assert_close(namespace["replayed_log_probs"], expected, rtol=0, atol=1e-3)
    expected_entropy = torch.special.entr(namespace["support_log_probs"].exp()).sum(-1)
    torch.testing.assert_close(
        namespace["entropy"], expected_entropy * is_completion, rtol=0, atol=1e-3
    )
    assert model.lm_head.weight.grad.isfinite().all() and model.lm_head.weight.grad.any()
