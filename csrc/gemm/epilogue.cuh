// The plain epilogue: scale, bias and addend, and then to global memory.
//
// An SM stores about 30 bytes a cycle, so a tile takes two steps' time to leave. Fast sums leave registers for a whole
// tile in 16 bits, which then goes out while the next one is multiplied.
#pragma once

#include "common/flags.cuh"
#include "gemm/boxes.cuh"

namespace distfp8::matmul {

// sums = sums * scale + box
template <class Out>
__device__ void add_box(uint32_t box, float* sums, float scale, int lane) {
  constexpr int kCount = 16 / sizeof(Out);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Pack<Out> pack = read_box<Out>(box, i, lane);
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const bool masks = std::is_same_v<Out, __nv_bfloat16> && j % 2;  // the conversion would take two shifts
      const float addend = masks ? __uint_as_float(pack.words[j / 2] & 0xffff0000) : pack[j];
      sums[kCount * i + j] = fmaf(sums[kCount * i + j], scale, addend);
    }
  }
}

template <Sums Mode, class Given = Problem>
class Storing {
 public:
  using Job = Given;
  using Piece = typename Job::Piece;

  __device__ Storing(const Job& problem, Shared& shared, int warp, int lane)
      : p_(problem), shared_(shared), boxes_(shared, warp, lane), warp_(warp) {}

  __device__ void store(float (&sums)[kSums], float scale, const Piece& tile, Ring& ring) {
    due_ = p_.counts ? kStepsToLeave : -1;
    switch (p_.out_type) {
      case Type::bfloat16: return store_as<__nv_bfloat16>(sums, scale, tile, ring);
      case Type::float16: return store_as<__half>(sums, scale, tile, ring);
      default: store_as<float>(sums, scale, tile, ring);
    }
  }

  __device__ int due() const { return due_; }

  __device__ void resume() {
    if (Mode == Sums::fast && halves_held_) return send_half();
    // Tells the counting warp of the last tile.
    const uint32_t thread = thread_afresh();
    if (thread % 32 == 0) {
      uint32_t* stored = &shared_.stored[thread / 32];
      tma::wait_until_written();
      tma::fence_global();  // orders TMA's writes before the release below
      publish(stored, *stored + 1);
    }
    __syncwarp();
    due_ = -1;
  }

  __device__ void finish() const { boxes_.await<0>(); }

 private:
  static constexpr int kBoxes = Mode == Sums::scaled_columns ? 1 : 2;  // that each warp has in flight
  static constexpr int kStepsToLeave = 2;                              // for two boxes

  template <class Out>
  __device__ void store_as(float (&sums)[kSums], float scale, const Piece& tile, Ring& ring) {
    constexpr int kBoxColumns = 128 / sizeof(Out);
    constexpr bool kHolds = Mode == Sums::fast && sizeof(Out) == 2;
    const int column_in_part = p_.column_in_part(tile), row = tile.row + warp_ % 4 * kWarpRows, lane = boxes_.lane;
    // Of the sums that are so many columns into this warp's.
    const auto corner_at = [&](int columns) {
      const Corner corner = corner_of<Mode>(warp_ / 4, columns / kHalf, tile.wide);
      return Corner{corner.row, corner.column + columns % kHalf};
    };
    const auto column_of = [&](int columns) { return tile.column + corner_at(columns).column; };
    add_bias<Out>(p_, p_.first_bias(tile), sums, scale, lane, column_of);
#pragma unroll
    for (int i = 0; i < kTileColumns / kBoxColumns; ++i) {
      if (i * kBoxColumns == kHalf && !tile.wide) break;
      float* values = sums + i * kBoxColumns / 2;
      const int in_stage = i % kAddendBoxesPerStage;
      Words& words = held_[kHolds ? i / 2 : 0][kHolds ? i % 2 : 0];
      if (p_.addend_boxes) {
        if (in_stage == 0) ring.await();
        add_box<Out>(boxes_.base + ring.stage() * sizeof(Stage) + in_stage * kAddendBoxBytes, values, scale, lane);
        to_words<Out>(values, 1.f, words);
      } else {
        to_words<Out>(values, scale, words);
      }
      const bool frees = p_.addend_boxes && in_stage == kAddendBoxesPerStage - 1;
      if constexpr (kHolds) {
        if (frees) boxes_.seal();
      } else {
        // A tile has an even number of boxes, so each starts with the first.
        boxes_.await<kBoxes - 1>();
        write_box<sizeof(Out)>(boxes_[i % kBoxes], words, lane);
        boxes_.seal();
        const Corner corner = corner_at(i * kBoxColumns);
        const Place place = p_.place_of(tile, row + corner.row);
        boxes_.send(i % kBoxes, p_.out, column_in_part + corner.column, place.row, place.layer);
      }
      if (frees) ring.free(ring.stage()), ring.advance();
    }
    if constexpr (kHolds) {
      const Place place = p_.place_of(tile, tile.row + warp_ * kWarpRows);
      next_ = {place.row, column_in_part, place.layer};
      halves_held_ = 1 + tile.wide, due_ = 0;
    }
  }

  __device__ void send_half() {
    boxes_.send_pair(held_[0], p_.out, next_.column, kHalf / 2, next_.row, next_.part);
    move_up(held_);
    next_.column += kHalf;
    due_ = --halves_held_ || p_.counts ? due_ + kStepsToLeave : -1;
  }

  const Job& p_;
  Shared& shared_;
  const Boxes boxes_;
  const int warp_;
  int due_ = -1, halves_held_ = 0;
  Words held_[2][2];
  Tile next_;  // where the first held half goes
};

}  // namespace distfp8::matmul
