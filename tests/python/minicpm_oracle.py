"""MiniCPM4's rule for one sequence, written from that model's source and its kernels'."""

import torch


def means(k, kernel, stride):
    windows = k.unfold(0, kernel, stride) if len(k) >= kernel else k[:0, ..., None]
    return windows.mean(-1), stride * torch.arange(len(windows)) + kernel - 1


def chosen_blocks(q, k, sparse_config):
    """bool [kv_heads, queries, blocks]. The queries are the last tokens."""
    kernel, stride, block = (
        sparse_config[x] for x in ("kernel_size", "kernel_stride", "block_size")
    )
    positions = torch.arange(len(k) - len(q), len(k))[:, None]
    grouped = q.unflatten(1, (k.shape[1], -1)) * q.shape[2] ** -0.5
    fine, coarse = (
        torch.einsum("qhgc,jhc->hgqj", grouped, keys).masked_fill(ends > positions, -torch.inf)
        for keys, ends in (means(k, kernel, stride), means(k, 4 * kernel, 4 * stride))
    )
    scores = (fine - coarse.logsumexp(-1, keepdim=True)).exp().sum(1).nan_to_num(0, posinf=0)

    step, numbers = block // stride, torch.arange(-(-len(k) // block))
    padded = torch.nn.functional.pad(scores, (1, len(numbers) * step - scores.shape[2]))
    pooled = padded.unfold(2, step + 1, step).amax(-1)
    local = sparse_config["window_size"] // block
    behind = positions // block - numbers
    forced = (numbers < sparse_config["init_blocks"]) | ((behind >= 0) & (behind <= local))
    pooled = pooled.masked_fill(forced, torch.inf).masked_fill(behind < 0, -1)
    # Neighbours share a window, so ties are common. The model leaves their order to torch.topk.
    best = pooled.argsort(dim=2, descending=True, stable=True)[..., : sparse_config["topk"] + local]
    return torch.zeros_like(pooled, dtype=torch.bool).scatter(2, best, True) & (behind >= 0)


def attention(q, k, v, sparse_config, is_sparse):
    columns = torch.arange(len(k))
    seen = (columns <= columns[-len(q) :, None]).expand(k.shape[1], -1, -1)
    if is_sparse:
        seen = (
            seen & chosen_blocks(q, k, sparse_config)[..., columns // sparse_config["block_size"]]
        )
    seen = seen.repeat_interleave(q.shape[1] // k.shape[1], 0)
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, seen, enable_gqa=True).transpose(0, 1)
