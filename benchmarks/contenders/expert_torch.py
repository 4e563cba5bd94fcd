"""Any model's training step in PyTorch, set up as an expert would."""

import torch

_WARM_UP_STEPS = 3


def training_step(model, loss_of, batch, device, compiled=True):
    """Channels last and fused AdamW. On a GPU it autocasts, and after some real steps replays one from a CUDA graph."""
    is_gpu, torch.backends.cudnn.benchmark = device == "cuda", True
    model = model.to(device, memory_format=torch.channels_last)
    batch = [x.to(device, memory_format=torch.channels_last if x.ndim == 4 else torch.preserve_format) for x in batch]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=is_gpu)
    loss_of = torch.compile(loss_of, dynamic=False) if compiled else loss_of

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=is_gpu, cache_enabled=False):
            loss = loss_of(model, *batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return _graphed(step) if is_gpu else step


def _graphed(step):
    stream, graph, losses = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []

    def run():
        if len(losses) < _WARM_UP_STEPS:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                losses.append(step())
            torch.cuda.synchronize()
            return losses[-1]
        if len(losses) == _WARM_UP_STEPS:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
                losses.append(step())
        graph.replay()
        return losses[-1]

    return run
