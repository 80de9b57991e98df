"""The scripts in examples/, and the recipes in docs/, run as written."""

import re
import runpy
from pathlib import Path

import pytest
from test_docs import CODE_PATTERN, build_example_namespace

from tempscale_torch.scalers.base import Scaler

ROOT = Path(__file__).parent.parent


def load_example(name):
    return runpy.run_path(ROOT / "examples" / f"{name}.py")


def assert_held_out_metrics_improve(output):
    pairs = re.findall(r"held-out \w+ ([\d.]+) -> ([\d.]+)", output)
    assert len(pairs) == 2 and all(float(after) < float(before) for before, after in pairs)


def test_digits_example_improves_metrics_and_saves_a_plot(tmp_path, capsys):
    pytest.importorskip("sklearn")
    load_example("digits")["main"](tmp_path / "out.png")
    assert_held_out_metrics_improve(capsys.readouterr().out)
    assert (tmp_path / "out.png").exists()


@pytest.mark.parametrize(
    ("name", "file_name", "extra_args"),
    [("sentiment", "sst2_dev.tsv", []), ("language_model", "wikitext2_valid.txt", [1536])],
)
def test_pretrained_model_example_improves_metrics(
    data_directory, capsys, name, file_name, extra_args
):
    load_example(name)["main"](data_directory / "text" / file_name, *extra_args)
    assert_held_out_metrics_improve(capsys.readouterr().out)


@pytest.mark.usefixtures("data_directory")  # It gates the tests that download a model.
def test_generate_example_is_reproducible(capsys):
    outputs = [load_example("generate")["main"]() or capsys.readouterr().out for _ in range(2)]
    assert outputs[0] == outputs[1] and len(outputs[0].split()) > 20


@pytest.mark.slow
def test_decoding_loop_example_recovers_the_temperature(capsys):
    load_example("decoding_loop")["main"]()
    temperature = float(re.search(r"T = ([\d.]+)", capsys.readouterr().out)[1])
    assert temperature == pytest.approx(1.5, 0.05)


def test_explorer_plot_follows_its_widgets():
    pytest.importorskip("matplotlib")
    explorer = load_example("explorer")["Explorer"]()
    explorer.preset_buttons.set_active(1)
    explorer.target_buttons.set_active(2)
    explorer.temperature_slider.set_val(-2)
    assert explorer.ax.get_title() == "T = 0.25: the NLL of class 2 is 48"
    assert [bar.get_height() for bar in explorer.bar_groups[1]] == [1, 0, 0]


@pytest.mark.parametrize("page_name", ["recipes.md", "deploying.md", "migrating.md"])
def test_every_recipe_runs_inference_in_eval_mode(page_name, tmp_path, monkeypatch):
    def assert_eval_mode(module, _):
        assert not module.training

    monkeypatch.chdir(tmp_path)
    namespace = build_example_namespace()
    models = [namespace["model"], namespace["lm"]]
    for model in models:
        model.register_forward_pre_hook(assert_eval_mode)
    for _, code, _ in CODE_PATTERN.findall((ROOT / "docs" / page_name).read_text("utf-8")):
        for model in models:  # No recipe may rely on an earlier one.
            model.train()
        previous_values = list(namespace.values())
        exec(code, namespace)
        for value in namespace.values():
            if isinstance(value, Scaler) and not any(value is other for other in previous_values):
                assert value.model is None or not value.model.training, code
