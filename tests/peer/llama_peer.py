"""Greedy generation with an adapter in llama.cpp, through the C interface that llama-cpp-python exposes.

pip builds that package from its source, for the processor that it runs on.
"""

import ctypes
import os
from pathlib import Path

import llama_cpp
import numpy

FILE_TYPES = {"q8": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "q4": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_1}
TOKENS_IN_A_ROW = 256


@llama_cpp.llama_log_callback
def ignore_log(level: int, text: bytes, data: ctypes.c_void_p) -> None:
    pass


llama_cpp.llama_log_set(ignore_log, None)
llama_cpp.llama_backend_init()


def quantize(source: Path, target: Path, name: str) -> None:
    """Write a model in the blocks that loradeck's `quantize` of this name uses."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = FILE_TYPES[name]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp cannot quantise {source}")


class Generator:
    """A model and its adapter, with a cache for so many rows."""

    def __init__(self, model: Path, adapter: Path, rows: int, has_flash_attention: bool) -> None:
        self.model = llama_cpp.llama_model_load_from_file(bytes(model), llama_cpp.llama_model_default_params())
        self.vocabulary = llama_cpp.llama_model_get_vocab(self.model)
        settings = llama_cpp.llama_context_default_params()
        settings.n_seq_max = rows
        settings.n_ctx = rows * TOKENS_IN_A_ROW
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if has_flash_attention:
            settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self.context = llama_cpp.llama_init_from_model(self.model, settings)
        self.batch = llama_cpp.llama_batch_init(settings.n_batch, 0, 1)
        loaded = llama_cpp.llama_adapter_lora_init(self.model, bytes(adapter))
        adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(loaded)
        if not loaded or llama_cpp.llama_set_adapters_lora(self.context, adapters, 1, (ctypes.c_float * 1)(1.0)):
            raise RuntimeError(f"llama.cpp cannot use {adapter}")

    def close(self) -> None:
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def step(self, rows: dict[int, list[int]], done: dict[int, int]) -> dict[int, int]:
        """Compute each row's tokens after the first `done`, and return its likeliest next one."""
        batch = self.batch
        last = {}
        count = 0
        for row, tokens in rows.items():
            for position in range(done[row], len(tokens)):
                batch.token[count] = tokens[position]
                batch.pos[count] = position
                batch.n_seq_id[count] = 1
                batch.seq_id[count][0] = row
                batch.logits[count] = position == len(tokens) - 1
                count += 1
            last[row] = count - 1
        batch.n_tokens = count
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama.cpp cannot decode the batch")
        shape = (llama_cpp.llama_vocab_n_tokens(self.vocabulary),)
        picked = {}
        for row, index in last.items():
            logits = numpy.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, index), shape)
            picked[row] = int(logits.argmax())
        return picked

    def generate(self, prompts: list[list[int]], most_tokens: int) -> int:
        """Reply to all the prompts together, and count the new tokens. A prefix that they share is computed once."""
        memory = llama_cpp.llama_get_memory(self.context)
        llama_cpp.llama_memory_clear(memory, False)
        shared = len(os.path.commonprefix(prompts)) if len(prompts) > 1 else 0
        if shared:
            self.step({0: prompts[0][:shared]}, {0: 0})
            for row in range(1, len(prompts)):
                llama_cpp.llama_memory_seq_cp(memory, 0, row, -1, -1)
        rows = {row: list(prompt) for row, prompt in enumerate(prompts)}
        done = dict.fromkeys(rows, shared)
        written = 0
        while rows:
            for row, token in self.step(rows, done).items():
                done[row] = len(rows[row])
                rows[row].append(token)
                written += 1
                is_full = len(rows[row]) == len(prompts[row]) + most_tokens
                if is_full or llama_cpp.llama_vocab_is_eog(self.vocabulary, token):
                    del rows[row]
        return written
