// The routed experts of MoE layers, or one shard's slice of each.
#pragma once

#include <atomic>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "cpu/activations.h"
#include "cpu/pool.h"

namespace ktray {

// `gate` and `up` are [width, hidden] and `down` is [hidden, width]. The width may be 0.
struct Expert {
  Matrix gate, up, down;

  int width() const { return gate.rows; }
};

class Experts {
 public:
  static constexpr int32_t kElsewhere = -1;  // in place of an expert that a GPU computes

  Experts(std::vector<int> cpus, bool shares_cores, int hidden, int top_k, int max_tokens);

  Pool& pool() { return pool_; }
  int hidden() const { return hidden_; }
  int top_k() const { return top_k_; }
  int max_tokens() const { return max_tokens_; }

  // The weights must outlive this object.
  void add_layer(int layer, std::vector<Expert> experts);

  // out[t] = sum over k of weights[t, k] * down(silu(gate x[t]) * up x[t]) for expert ids[t, k].
  // `x` and `out` are [tokens, hidden]; `ids` and `weights` are [tokens, top_k].
  // A choice of kElsewhere adds nothing. Returns the number of distinct experts read, leaving out those of width 0.
  int run(int layer, int tokens, const float* x, const int32_t* ids, const float* weights, float* out);

  // Bytes a second that the pool reads from all layers in turn, with no arithmetic.
  double read_bandwidth(double seconds);

 private:
  struct Layer {
    std::vector<Expert> experts;
    unsigned input_encodings = 0;
  };

  // One token's visit to one expert.
  struct Visit {
    int visitor;
    float weight;
  };

  // Up to kTokensAtOnce consecutive visits to one expert.
  struct Group {
    const Expert* expert;
    int first_visit;
    int visits;
    int first_panel;  // counting the gate panels of all groups
  };

  // A strip is some output columns across all experts, so no two threads add to the same sum.
  struct Strips {
    int count;
    int tiles;
    int tile_rows;

    int start(int strip) const { return tiles * strip / count * tile_rows; }
    int widest() const { return (tiles + count - 1) / count * tile_rows; }
  };

  struct alignas(128) Countdown {
    std::atomic<int> left;
  };

  struct alignas(128) Scratch {
    Activations inputs;  // those of one group's visitors, side by side
    const Group* gathered;
    Buffer<float> sums;  // some columns of each visitor's result
  };

  int group_by_expert(const Layer& layer, int tokens, const int32_t* ids, const float* weights);
  void activate(Item item, unsigned encodings);
  Strips divide_columns() const;
  void wish_for_strip(const Strips& strips, Item item);
  void project(int first_row, int end_row, Item item, float* out) const;

  Pool pool_;
  const int hidden_, top_k_, max_tokens_;
  std::unordered_map<int, Layer> layers_;
  int max_width_ = 0;
  unsigned inner_encodings_ = 1u << kFloat32;

  Activations inputs_;  // a row for each visitor
  Activations inner_;   // silu(gate) * up, a row for each visit
  std::vector<Scratch> scratch_;  // of each thread
  std::vector<int32_t> ids_;
  std::vector<int> cursors_;
  std::vector<int> visitors_;  // the tokens with a visit
  std::vector<Visit> visits_;
  std::vector<Group> groups_;
  std::vector<Countdown> countdowns_;  // of each group's panels
  int panels_ = 0;
  std::atomic<size_t> matrices_read_ = 0;  // by read_bandwidth, which goes on from there to avoid what is cached
};

}  // namespace ktray
