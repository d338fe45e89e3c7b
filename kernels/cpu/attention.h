// Paged attention over a float16 cache. ktray/attention/base.py says what it computes.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/kernels.h"
#include "cpu/pool.h"
#include "cpu/view.h"

namespace ktray {

// Latent attention is one KV head whose keys are the latent followed by the rotated part, and whose values
// are the latent alone.
struct AttentionShape {
  int heads;
  int kv_heads;
  int key_dim;
  int value_dim;
  int rope_dim;
  bool latent;
  bool interleaved;
  float scale;
  int layers;
  int pages;
};

// A Batch of ktray/messages/step.py, and the cosines and sines of its positions as [tokens, 2, rope_dim / 2].
struct AttentionBatch {
  std::vector<int32_t> query_offsets, lengths, page_offsets, pages, slots;
  std::vector<float> rotation;
};

class Attention {
 public:
  Attention(Pool& pool, const AttentionShape& shape);

  void prepare(AttentionBatch batch);

  // The norms of q and k may be null.
  void gqa(int layer, const View& qkv, const float* q_norm, const float* k_norm, float eps, const View& out);
  void mla(int layer, const View& q_latent, const View& q_rope, const View& kv, const float* norm, float eps,
           const View& out);

 private:
  // Queries that read the same keys: a run of one sequence's (token, head in the group) pairs.
  struct Task {
    int sequence;
    int kv_head;
    int first;
    int count;
  };

  void check_batch(const AttentionBatch& batch) const;
  void check_call(int layer, int tokens, bool shapes_agree) const;
  uint16_t* cached(int layer, int kv_head, int page) const;
  void rotate(int token, const float* x, float* out) const;

  // make_query(token, head, out) writes a query, ready but for its scale.
  template <class MakeQuery>
  void attend(int layer, const MakeQuery& make_query, const View& out);

  Pool& pool_;
  const AttentionShape shape_;
  const ptrdiff_t page_halves_;
  Buffer<uint16_t> cache_;              // [layer][KV head][page]
  std::vector<Buffer<float>> scratch_;  // for each thread
  AttentionBatch batch_;
  std::vector<Task> tasks_;
};

}  // namespace ktray
