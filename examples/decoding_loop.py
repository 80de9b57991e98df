"""A decoding loop with no host sync: graph-captured on a GPU, compiled on a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tempscale_torch import TemperatureScaler, TokenSampler

VOCAB_SIZE = 8000


def capture_cuda_graph(
    decode_step: Callable[[Tensor], Tensor], example_tokens: Tensor
) -> Callable[[Tensor], Tensor]:
    """Return `decode_step` as one CUDA graph. Each replay draws fresh random numbers."""
    input_buffer, graph = example_tokens.clone(), torch.cuda.CUDAGraph()
    decode_step(input_buffer)  # Libraries load, and kernels compile, outside the capture.
    with torch.cuda.graph(graph):
        output_buffer = decode_step(input_buffer)

    def replay_graph(tokens: Tensor) -> Tensor:
        input_buffer.copy_(tokens)
        graph.replay()
        return output_buffer.clone()

    return replay_graph


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # A toy bigram model, and text that is more varied than it expects.
    model = nn.Sequential(nn.Embedding(VOCAB_SIZE, 64), nn.Linear(64, VOCAB_SIZE)).to(device)
    model[1].weight *= 10
    context = torch.randint(VOCAB_SIZE, (1000,), device=device)
    next_tokens = TokenSampler(temperature=1.5)(model(context))

    scaler = TemperatureScaler(model).fit([(context, next_tokens)]).eval()
    sampler = TokenSampler(temperature=0.8, top_p=0.9)  # On top of the fitted T.

    def decode_step(tokens: Tensor) -> Tensor:
        return sampler(scaler(tokens))

    history = [context[:4]]
    optimized_step = (
        capture_cuda_graph(decode_step, history[0])
        if device == "cuda"
        else torch.compile(decode_step, fullgraph=True)
    )
    for _ in range(12):
        history.append(optimized_step(history[-1]))
    print(scaler.result)
    print(torch.stack(history, 1))  # The loop's first sync.


if __name__ == "__main__":
    main()
