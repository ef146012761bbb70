// The quantizer's plain prologues, and the FP8 transpose.
#include "quantize/grouped.cuh"

namespace distfp8 {

template <class T>
struct PlainPrologue : PrologueOf<T, 1> {
  static constexpr bool kShort = true;

  __device__ auto at(const Tile&) const {
    return [](int, const Pack<T>(&packs)[1], Values(&outputs)[1]) { unpack(packs[0], outputs[0]); };
  }
};

// `inputs` has the shape of the whole. A tile lies in one part, and reads from where row 0 would be if that were all.
template <class T>
struct StackingPrologue : PlainPrologue<T> {
  int64_t starts[kMostStacked];  // each part's first row, or past the end
  const T* origins[kMostStacked];

  __device__ Reader<T> input(int, const Tile& tile) const {
    Reader<T> reader = this->inputs[0];
#pragma unroll
    for (int part = 1; part < kMostStacked; ++part) reader.data = tile.top >= starts[part] ? origins[part] : reader.data;
    return reader;
  }
};

// Matrices of one layout, each with scales of its own. Their results follow one another.
template <class T>
struct LayeredPrologue : PlainPrologue<T> {
  static constexpr int kMostLayers = 128;
  const T* origins[kMostLayers];
  int first, count;

  unsigned layers() const { return count; }

  __device__ Reader<T> input(int, const Tile&) const {
    Reader<T> reader = this->inputs[0];
    return reader.data = origins[blockIdx.y], reader;
  }

  __device__ CastJob job_of(CastJob job) const {
    CastTarget& to = job.target;
    const int64_t layer = first + blockIdx.y, rows = this->inputs[0].rows, columns = this->inputs[0].columns;
    const auto scales = [&](int64_t down, int64_t across) {
      return !in_blocks(to.rule) ? 1 : ceil_div(across, kTile) * (to.rule == ScaleRule::strips ? down : ceil_div(down, kTile));
    };
    if (to.rows) to.rows += layer * rows * padded(columns);
    if (to.columns) to.columns += layer * columns * padded(rows);
    to.scale_inv += layer * scales(rows, columns) * sizeof(float);
    to.column_scales += layer * scales(columns, rows) * sizeof(float);
    to.value += (to.shares ? blockIdx.y * to.shares : layer) * sizeof(float);
    return job;
  }
};

struct DequantizingPrologue : PrologueOf<uint8_t, 1> {
  Type type;
  const float* scale_inv;
  int block_height;

  __device__ float scale_of(const Tile& tile, int64_t row) const {
    if (row >= tile.rows || tile.left >= tile.columns) return 0;
    if (block_height == 0) return *scale_inv;
    if (block_height == 1) return scale_inv[tile.left / kTile * tile.rows + row];
    return scale_inv[tile.left / kTile * ceil_div(tile.rows, kTile) + row / kTile];
  }

  // Lane x holds the scale of the thread's row x.
  __device__ auto at(const Tile& tile) const {
    const float own_scale = scale_of(tile, tile.row(tile.x % kPack));
    const int within = count_within(tile.column(), tile.columns);
    return [own_scale, within, type = type](int i, const Pack<uint8_t>(&packs)[1], Values(&outputs)[1]) {
      const float scale = __shfl_sync(~0u, own_scale, i, kLanes);
      widen(packs[0], type, outputs[0]);
#pragma unroll
      for (int j = 0; j < kPack; ++j) outputs[0][j] = __fmul_rn(outputs[0][j], scale);
      if (within < kPack) zero_from(within, outputs[0]);
    };
  }
};

__global__ void __launch_bounds__(kTileThreads) transpose_kernel(Reader<uint8_t> source, uint8_t* out) {
  follow_previous_kernel();
  const Tile tile(source.rows, source.columns, blockIdx.x);
  Pack<uint8_t> packs[kPack];
  tile.load(source, packs);
  uint2 bytes[kPack];
  memcpy(bytes, packs, sizeof(bytes));
  tile.store_columns(out, bytes);
}

void quantize(Matrix x, CastJob job, Stream stream) {
  const OnStream on(stream);
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    run_quantizer(PlainPrologue<T>{{{Reader<T>(x)}}}, job, on);
  });
}

void quantize_stacked(std::vector<Matrix> parts, CastJob job, Stream stream) {
  const OnStream on(stream);
  with_float_type(parts.at(0).type, [&](auto element) {
    using T = decltype(element);
    StackingPrologue<T> prologue = {{{{Reader<T>(parts[0])}}}};
    Reader<T>& whole = prologue.inputs[0];
    whole.rows = 0;
    for (size_t part = 0; part < kMostStacked; ++part) {
      prologue.starts[part] = part < parts.size() ? whole.rows : INT64_MAX;
      if (part >= parts.size()) continue;
      prologue.origins[part] = reinterpret_cast<const T*>(parts[part].data - whole.rows * whole.stride * sizeof(T));
      whole.aligned &= Reader<T>(parts[part]).aligned && whole.stride * sizeof(T) % alignof(Pack<T>) == 0;
      whole.rows += parts[part].rows;
    }
    run_quantizer(prologue, job, on);
  });
}

void quantize_layers(Matrix first, std::vector<Address> layers, CastJob job, Stream stream) {
  const OnStream on(stream);
  with_float_type(first.type, [&](auto element) {
    using T = decltype(element);
    LayeredPrologue<T> prologue = {{{{Reader<T>(first)}}}};
    for (; prologue.first < int(layers.size()); prologue.first += prologue.count) {
      prologue.count = std::min<int>(layers.size() - prologue.first, prologue.kMostLayers);
      for (int i = 0; i < prologue.count; ++i) {
        prologue.origins[i] = reinterpret_cast<const T*>(layers[prologue.first + i]);
        prologue.inputs[0].aligned &= layers[prologue.first + i] % alignof(Pack<T>) == 0;
      }
      run_quantizer(prologue, job, on);
    }
  });
}

void quantize_groups(Matrix x, Groups groups, CastJob job, Stream stream) {
  const OnStream on(stream);
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    run_quantizer(Grouped<PlainPrologue<T>>{{{{Reader<T>(x)}}}, GroupTable(groups)}, job, on);
  });
}

void quantize_again(Matrix x, Address scale_inv, int block_height, CastJob job, Stream stream) {
  const OnStream on(stream);
  const float* scales = reinterpret_cast<const float*>(scale_inv);
  run_quantizer(DequantizingPrologue{{{Reader<uint8_t>(x)}}, x.type, scales, block_height}, job, on);
}

void transpose(Matrix x, Address columns, Stream stream) {
  const OnStream on(stream);
  FittedKernel(transpose_kernel, kTileThreads, 0, on)
      .launch(tile_count(x.rows, x.columns), Reader<uint8_t>(x), reinterpret_cast<uint8_t*>(columns));
}

}  // namespace distfp8
