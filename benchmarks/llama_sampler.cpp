// Runs llama.cpp's sampler chain over rows of float32 logits. sampling.py builds and loads it.
#include <cstdint>
#include <vector>

#include "llama.h"

extern "C" void sample_rows(const float* logits, int rows, int vocab, float temperature, float top_p,
                            int top_k, int64_t* tokens) {
  static std::vector<llama_token_data> candidates;
  candidates.resize(vocab);
  llama_sampler* chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
  llama_sampler_chain_add(chain, llama_sampler_init_temp(temperature));
  if (top_k > 0) llama_sampler_chain_add(chain, llama_sampler_init_top_k(top_k));
  llama_sampler_chain_add(chain, llama_sampler_init_top_p(top_p, 1));
  llama_sampler_chain_add(chain, llama_sampler_init_dist(1));
  for (int64_t row = 0; row < rows; row++) {
    for (int id = 0; id < vocab; id++) candidates[id] = {id, logits[row * vocab + id], 0.0f};
    llama_token_data_array array{candidates.data(), candidates.size(), -1, false};
    llama_sampler_apply(chain, &array);
    tokens[row] = array.data[array.selected].id;
  }
  llama_sampler_free(chain);
}
