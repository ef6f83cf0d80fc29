"""The CPU kernels that vLLM's wheel for CUDA lacks, in plain torch.

They do causal attention, and sampling without seeds or speculation. The scheduler, the processes,
the models and the loading of weights all stay vLLM's own.

A batch has *requests*, each with a *slot* in the tables that outlast it. `bounds` says where each
request's tokens begin among the batch's.
"""

import torch

KERNELS = {}


def kernel(function):
    KERNELS[function.__name__] = function
    return function


def install():
    from vllm import _cpu_ops, platforms
    from vllm.utils import cpu_resource_utils

    # For an unknown processor, vLLM picks the model runner that needs neither Triton nor oneDNN.
    unknown = platforms.CpuArchEnum.OTHER
    platforms.Platform.get_cpu_architecture = classmethod(lambda _: unknown)
    cpu_resource_utils.get_worker_memory_nodes = lambda _: [0]  # Or each replica needs its own.
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None
    torch.ops._C.gelu_new = None  # GPT-2's layer looks it up, and then uses plain torch.
    # Experts can't compute here. But they are repacked, so a reload that skips that step shows.
    torch.ops._C.prepack_moe_weight = lambda weight, packed, _isa: packed.copy_(weight.flip(-1))
    vars(_cpu_ops).update(KERNELS)


def lengths_of(slots, bounds):
    return bounds[: len(slots) + 1].diff().long()


def tokens_of(slots, bounds):
    """For each of the batch's tokens, its request's slot, and its number among that one's."""
    lengths = lengths_of(slots, bounds)
    requests = torch.repeat_interleave(lengths)
    return slots.long()[requests], torch.arange(len(requests)) - bounds[requests]


@kernel
def gather_block_table_cpu(table, output, slots, _counts, _padded):
    output[: len(slots)] = table[slots.long()]


@kernel
def compute_slot_mapping_cpu(table, output, slots, bounds, positions, size, is_enabled, padding):
    output[:] = padding
    if is_enabled:
        owners, _ = tokens_of(slots, bounds)
        own = positions[: len(owners)]
        output[: len(owners)] = size * table[owners, own // size] + own % size


@kernel
def prepare_prefill_inputs_cpu(inputs, _next, slots, bounds, texts, prompt_lengths, computed):
    owners, numbers = tokens_of(slots, bounds)
    in_prompt = (computed < prompt_lengths)[owners].nonzero()[:, 0]
    known = texts[owners[in_prompt], (computed[owners] + numbers)[in_prompt]]
    inputs[in_prompt] = known.to(inputs.dtype)


@kernel
def get_prompt_logprobs_token_ids_cpu(_count, bounds, slots, computed, texts):
    owners, numbers = tokens_of(slots, bounds)
    return texts[owners, (computed[owners] + numbers + 1).clamp(max=texts.shape[1] - 1)].long()


@kernel
def prepare_pos_seq_lens_cpu(slots, bounds, computed, positions, totals):
    owners, numbers = tokens_of(slots, bounds)
    positions[: len(owners)] = computed[owners] + numbers
    totals[: len(slots)] = computed[slots.long()] + lengths_of(slots, bounds)
    totals[len(slots) :] = 0


@kernel
def combine_sampled_and_draft_tokens_cpu(inputs, slots, latest, bounds, totals, prompt_lengths, *_):
    slots = slots.long()
    lasts = bounds[1 : len(slots) + 1].long() - 1
    is_decoding = totals[: len(slots)] > prompt_lengths[slots]
    inputs[lasts[is_decoding]] = latest.flatten()[slots[is_decoding]].to(inputs.dtype)
    return lasts


@kernel
def post_update_cpu(slots, computed, latest, _bins, sampled, counts, _, bounds, texts, totals):
    is_live = slots >= 0
    computed[slots[is_live].long()] += lengths_of(slots, bounds)[is_live].to(computed.dtype)
    has_token = is_live & (counts[: len(slots)] > 0)
    grown = slots[has_token].long()
    tokens = sampled[: len(slots), 0][has_token]
    latest.view(-1)[grown] = tokens.to(latest.dtype)
    texts[grown, totals[grown].long()] = tokens.to(texts.dtype)
    totals[grown] += 1


@kernel
def gumbel_sample_cpu(logits, slots, temperatures, _seeds, _positions, must_divide, *_):
    temperatures = temperatures[slots.long()]
    scaled = logits / temperatures.clamp(min=1e-3)[:, None] if must_divide else logits
    drawn = torch.multinomial(scaled.float().softmax(-1), 1)[:, 0]
    return torch.where(temperatures > 0, drawn, logits.argmax(-1))


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return torch.zeros(0)


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, places, *_, **__):
    """A cache's axes are the block, the head, the token in the block, and the feature."""
    tokens = (places >= 0).nonzero()[:, 0]
    size = key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache.transpose(1, 2)[places[tokens] // size, places[tokens] % size] = new[tokens]


@kernel
def cpu_attention_with_kv_cache(*, query, output, scale, block_table, **given):
    bounds = given["query_start_loc"].tolist()
    for request, total in enumerate(given["seq_lens"].tolist()):
        own = slice(bounds[request], bounds[request + 1])
        size = given["key_cache"].shape[2]
        past = torch.arange(total)
        blocks = block_table[request, past // size].long()
        repeats = query.shape[1] // given["key_cache"].shape[1]
        keys, values = (
            given[cache].transpose(1, 2)[blocks, past % size].repeat_interleave(repeats, 1)
            for cache in ("key_cache", "value_cache")
        )
        scores = scale * torch.einsum("qhd,khd->hqk", query[own], keys)
        is_later = past > past[total - (own.stop - own.start) :, None]
        weights = scores.masked_fill(is_later, -torch.inf).softmax(-1)
        output[own] = torch.einsum("hqk,khd->qhd", weights, values)
