"""Sliders for temperature and top-p over three logits. `tempscale explore` prints the same."""

import torch
from matplotlib import pyplot as plt
from matplotlib.widgets import RadioButtons, Slider

from tempscale_torch import log_probs, sampling_probs

PRESET_LOGITS = {"Moderate [2, 1, -1]": [2.0, 1.0, -1.0], "Sharp [8, 0, -4]": [8.0, 0.0, -4.0]}
SERIES_COLORS = {
    "softmax": "0.7",
    "top-p, temperature first": "#0072B2",
    "top-p, temperature last": "#D55E00",
}
BAR_WIDTH = 0.27


class Explorer:
    def __init__(self) -> None:
        self.figure = plt.figure(figsize=(9, 5.5))
        add_axes = self.figure.add_axes
        self.ax = add_axes((0.08, 0.27, 0.64, 0.63), ylim=(0, 1.22), ylabel="Probability")
        self.ax.set_yticks([0, 0.25, 0.5, 0.75, 1])
        self.ax.spines[["top", "right"]].set_visible(False)
        self.bar_groups = [
            self.ax.bar(torch.arange(3) + BAR_WIDTH * offset, 0, BAR_WIDTH, color=color, label=name)
            for offset, (name, color) in enumerate(SERIES_COLORS.items(), start=-1)
        ]
        self.bar_labels = []
        self.ax.legend(loc="upper center", ncols=3, frameon=False, fontsize="small")

        # The slider sets log2 T, so that halving and doubling move it equally far.
        self.temperature_slider = Slider(
            add_axes((0.15, 0.12, 0.52, 0.04)), "Temperature", -2, 2, valinit=0
        )
        self.top_p_slider = Slider(
            add_axes((0.15, 0.05, 0.52, 0.04)), "Top-p", 0, 1, valinit=0.9, valstep=0.01
        )
        self.preset_buttons = RadioButtons(
            add_axes((0.75, 0.66, 0.23, 0.2), title="Logits"), list(PRESET_LOGITS)
        )
        self.target_buttons = RadioButtons(
            add_axes((0.75, 0.3, 0.23, 0.25), title="Target"), ["0", "1", "2"]
        )
        self.temperature_slider.on_changed(self.update_plot)
        self.top_p_slider.on_changed(self.update_plot)
        self.preset_buttons.on_clicked(self.update_plot)
        self.target_buttons.on_clicked(self.update_plot)
        self.update_plot()

    def update_plot(self, _: object = None) -> None:
        logits = torch.tensor(PRESET_LOGITS[self.preset_buttons.value_selected])
        temperature, top_p = 2**self.temperature_slider.val, self.top_p_slider.val
        class_log_probs = log_probs(logits, temperature)
        filtered_probs = [
            sampling_probs(logits, temperature=temperature, top_p=top_p, order=order)
            for order in ("temperature_first", "temperature_last")
        ]
        while self.bar_labels:
            self.bar_labels.pop().remove()
        for bars, probs in zip(
            self.bar_groups, [class_log_probs.exp(), *filtered_probs], strict=True
        ):
            for bar, probability in zip(bars, probs.tolist(), strict=True):
                bar.set_height(probability)
            texts = [f"{probability:.3f}" if probability else "filtered" for probability in probs]
            self.bar_labels += self.ax.bar_label(bars, texts, padding=2, fontsize="small")
        tick_labels = [f"class {index} (logit {logit:g})" for index, logit in enumerate(logits)]
        self.ax.set_xticks(range(3), tick_labels)
        target = int(self.target_buttons.value_selected)
        nll = -class_log_probs[target]
        self.ax.set_title(f"T = {temperature:.2f}: the NLL of class {target} is {nll:.4g}")
        self.temperature_slider.valtext.set_text(f"{temperature:.2f}")
        self.figure.canvas.draw_idle()


if __name__ == "__main__":
    explorer = Explorer()
    plt.show()
