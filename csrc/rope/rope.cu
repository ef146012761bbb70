// Splits a tensor's heads, or joins them, and rotates them on the way.
//
// A block's x runs over a head's channels, y over heads and z over tokens. A thread holds two runs of N channels, which
// between them have both members of each pair, for a few heads. While those are in flight, the threads of a token
// share out its sines and cosines.
#include <algorithm>

#include "common/grid.cuh"
#include "common/pack.cuh"
#include "rope/angles.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 256;
// Threads on an SM, which sets their registers. Only Hopper's code fits in 64.
#if __CUDA_ARCH__ == 900
constexpr int kResident = 1024;
#else
constexpr int kResident = 768;
#endif
constexpr int kMostColumns = 128;  // a block's x times its z, which keeps two tables within 36 KB

// A part's heads in one tensor, counted in the mixed one's elements. After each group's share come `gap` of other parts.
struct Walk : StridedHeads {
  int64_t gap, term;

  Walk() = default;
  Walk(const StridedHeads& x, int64_t gap, bool wider) : StridedHeads(x), gap(gap) {
    for (int64_t* stride : {&outer, &inner, &head, &channel}) *stride <<= wider;
    term = head, head *= terms;
  }

  template <class T>
  __device__ T* at(unsigned i, unsigned j, unsigned h, unsigned group) const {
    return reinterpret_cast<T*>(data) + i * outer + j * inner + h * head + group * gap;
  }
};

struct Part {
  Walk from, to;
  unsigned begin, end;  // among the heads of all parts, end to end
  unsigned reciprocal;  // 2^31 over a group's share of the heads
  int table, width;     // 0 if it does not rotate

  // Exact while the heads times that share are below 2^30, and for one group always.
  __device__ unsigned group_of(unsigned head) const { return __umulhi(2 * head + 1, reciprocal); }
};

struct Job {
  Part parts[3];
  Angles angles[2];
  unsigned tokens, inner, units;
  int tables, head_dim;
  bool interleaved, join;
};

// Where a thread's two runs begin. They halve either the channels that rotate or the rest.
template <int N>
struct Runs {
  int first, second;
  bool rotates;

  __device__ Runs(const Job& job, int unit, int width) : rotates(unit * N < width / 2) {
    if (!rotates) {
      // Of an odd count, the last channel is copied twice.
      first = unit * N + width / 2, second = min(first + (job.head_dim - width + 1) / 2, job.head_dim - 1);
    } else if (N == 1 && job.interleaved) {
      first = 2 * unit, second = first + 1;
    } else {
      first = unit * N, second = first + width / 2;
    }
  }

  // Slots count through the first run and then the second.
  __device__ int channel(int slot) const { return slot < N ? first + slot : second + slot - N; }
};

template <int N>
constexpr int kColumnQuads = N | 1;  // odd, so that neighbours read from different banks

// For each of this thread's slots, what multiplies it and what multiplies its partner.
template <int N>
__device__ float2* rotations(int table) {
  extern __shared__ float4 shared[];
  const unsigned column = (table * blockDim.z + threadIdx.z) * blockDim.x + threadIdx.x;
  return reinterpret_cast<float2*>(shared + column * kColumnQuads<N>);
}

template <int N>
__device__ void fill_factors(const Job& job, int table, int unit, unsigned i, unsigned j) {
  const Angles& angles = job.angles[table];
  const Runs<N> runs(job, unit, angles.width);
  if (!runs.rotates) return;
  const float* row = angles_of(angles, i, j);
  float2* slots = rotations<N>(table);
#pragma unroll 1
  for (int slot = threadIdx.y; slot < 2 * N; slot += blockDim.y) {
    const float2 rotation = cosine_and_sine(row[runs.channel(slot) * angles.channel_stride]);
    const int partner = slot ^ (job.interleaved ? 1 : N);
    slots[slot].x = rotation.x;
    slots[job.join ? partner : slot].y = slot < partner ? -rotation.y : rotation.y;
  }
}

// Where one thread's share of one head comes from, and goes.
template <class Piece>
struct Route {
  using T = typename Piece::T;
  static constexpr int N = Piece::N;
  using Step = std::conditional_t<N == 1, int64_t, int>;  // packs need adjacent channels
  T *from = nullptr, *to = nullptr;
  Step from_second = 0, to_second = 0;
  int table = -1;  // none for channels that pass through
  const Walk* source;

  Route() = default;
  __device__ Route(const Job& job, const Part& part, int unit, unsigned i, unsigned j, unsigned head) {
    const Runs<N> runs(job, unit, part.width);
    const unsigned h = head - part.begin, group = part.group_of(h);
    const Step from_step = N == 1 || Piece::kSums ? part.from.channel : 1, to_step = N == 1 ? part.to.channel : 1;
    from = part.from.at<T>(i, j, h, group) + runs.first * from_step;
    to = part.to.at<T>(i, j, h, group) + runs.first * to_step;
    from_second = (runs.second - runs.first) * from_step, to_second = (runs.second - runs.first) * to_step;
    table = runs.rotates ? part.table : -1, source = &part.from;
  }

  // Branches, since an index would make each field a load from constant memory.
  __device__ static Route of(const Job& job, int unit, unsigned i, unsigned j, unsigned head) {
    if (head < job.parts[0].end) return {job, job.parts[0], unit, i, j, head};
    if (head < job.parts[1].end) return {job, job.parts[1], unit, i, j, head};
    if (head < job.parts[2].end) return {job, job.parts[2], unit, i, j, head};
    return {};
  }
};

// A thread's two runs of one head, as they are stored.
template <class Element, int Channels>
struct Copy {
  using T = Element;
  static constexpr int N = Channels, kInFlight = 3, kBlocks = kResident / kThreads / (sizeof(T) / 2);
  static constexpr bool kSums = false;
  using Run = std::conditional_t<N == 1, T, Pack<T>>;
  Run runs[2];

  __device__ void load(const Route<Copy>& route) {
    runs[0] = *reinterpret_cast<const Run*>(route.from);
    runs[1] = *reinterpret_cast<const Run*>(route.from + route.from_second);
  }

  __device__ void store(T* first, T* second) const {
    *reinterpret_cast<Run*>(first) = runs[0], *reinterpret_cast<Run*>(second) = runs[1];
  }

  __device__ float value(int slot) const {
    if constexpr (N == 1) {
      return float(runs[slot]);
    } else {
      return runs[slot / N][slot % N];
    }
  }

  // This slot and the next.
  __device__ void set(int slot, float a, float b) {
    if constexpr (N == 1) {
      runs[0] = T(a), runs[1] = T(b);
    } else if constexpr (sizeof(T) == 2) {
      runs[slot / N].words[slot % N / 2] = pack_pair<T>(a, b);
    } else {
      runs[slot / N].words[slot % N] = __float_as_uint(a), runs[slot / N].words[slot % N + 1] = __float_as_uint(b);
    }
  }
};

// The same in FP32, of a head that is stored so, or in several terms.
template <class Element>
struct Sum {
  using T = Element;
  static constexpr int N = kPack, kInFlight = 2, kBlocks = 3;
  static constexpr bool kSums = true;
  float values[2 * N];

  __device__ void load(const Route<Sum>& route) {
    route.source->type == Type::float32 ? add_up<float>(route) : add_up<T>(route);
  }

  template <class Term>
  __device__ void add_up(const Route<Sum>& route) {
    const auto add = [&](const T* from, bool first) {
      const Pack<Term> runs[] = {*reinterpret_cast<const Pack<Term>*>(from),
                                 *reinterpret_cast<const Pack<Term>*>(from + route.from_second)};
#pragma unroll
      for (int slot = 0; slot < 2 * N; ++slot) values[slot] = runs[slot / N][slot % N] + (first ? -0.f : values[slot]);
    };
    add(route.from, true);
#pragma unroll 3
    for (int term = 1; term < route.source->terms; ++term) add(route.from + term * route.source->term, false);
  }

  __device__ void store(T* first, T* second) const {
    Copy<T, N> rounded;
#pragma unroll
    for (int slot = 0; slot < 2 * N; slot += 2) rounded.set(slot, values[slot], values[slot + 1]);
    rounded.store(first, second);
  }

  __device__ float value(int slot) const { return values[slot]; }
  __device__ void set(int slot, float a, float b) { values[slot] = a, values[slot + 1] = b; }
};

template <class Piece>
__device__ Piece rotated(const Piece& piece, const float2* slots, bool interleaved) {
  const auto at = [&](int slot, float own, float other) {
    const float neighbour = piece.value(slot ^ 1), opposite = piece.value(slot ^ Piece::N);
    return fmaf(piece.value(slot), own, (interleaved ? neighbour : opposite) * other);
  };
  Piece result;
#pragma unroll
  for (int slot = 0; slot < 2 * Piece::N; slot += 2) {
    const float4 f = reinterpret_cast<const float4*>(slots)[slot / 2];
    result.set(slot, at(slot, f.x, f.y), at(slot + 1, f.z, f.w));
  }
  return result;
}

template <class Piece>
__global__ void __launch_bounds__(kThreads, Piece::kBlocks) move_heads_kernel(const __grid_constant__ Job job) {
  constexpr int N = Piece::N, kInFlight = Piece::kInFlight;
  follow_previous_kernel();
  const unsigned token = blockIdx.x * blockDim.z + threadIdx.z, unit = blockIdx.y * blockDim.x + threadIdx.x;
  const unsigned i = token / job.inner, j = token % job.inner;
  Route<Piece> routes[kInFlight];
  Piece pieces[kInFlight];
  if (token < job.tokens && unit < job.units) {
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      routes[r] = Route<Piece>::of(job, unit, i, j, (blockIdx.z * kInFlight + r) * blockDim.y + threadIdx.y);
      if (routes[r].to) pieces[r].load(routes[r]);
    }
#pragma unroll 1
    for (int table = 0; table < job.tables; ++table) fill_factors<N>(job, table, unit, i, j);
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kInFlight; ++r) {
    if (routes[r].table >= 0) pieces[r] = rotated(pieces[r], rotations<N>(routes[r].table), job.interleaved);
    if (routes[r].to) pieces[r].store(routes[r].to, routes[r].to + routes[r].to_second);
  }
}

template <class T>
bool moves_in_packs(const Job& job) {
  const auto aligned = [](const Walk& walk) {
    const Address steps = (walk.outer | walk.inner | walk.term) * sizeof(T);
    const int size = walk.type == Type::float32 ? 4 : 2;
    return walk.channel * sizeof(T) == size && (walk.data | steps) % alignof(Pack<T>) == 0;
  };
  return job.head_dim % (2 * kPack) == 0 && std::all_of(job.parts, job.parts + 3, [&](const Part& part) {
           return part.begin >= part.end || (part.width % (2 * kPack) == 0 && aligned(part.from) && aligned(part.to));
         });
}

template <class Piece>
void launch(Job job, unsigned heads, const OnStream& on) {
  constexpr int N = Piece::N;
  job.units = ceil_div(job.head_dim, 2 * N);
  const unsigned x = std::min(job.units, 32u), rows = ceil_div(heads, Piece::kInFlight);
  const unsigned layers = ceil_div(rows, kThreads / x), y = ceil_div(rows, layers);
  const unsigned z = std::min({kThreads / (x * y), kMostColumns / x, 64u});
  const dim3 grid(ceil_div(job.tokens, z), ceil_div(job.units, x), layers);
  const size_t shared = job.tables * z * x * kColumnQuads<N> * sizeof(float4);
  FittedKernel(move_heads_kernel<Piece>, dim3(x, y, z), shared, on).launch(grid, job);
}

}  // namespace

void move_heads(HeadsShape shape, StridedHeads mixed, int groups, std::vector<StridedHeads> parts,
                std::vector<Angles> angles, bool interleaved, bool join, Stream stream) {
  const int64_t tokens = shape.outer * shape.inner;
  if (tokens == 0 || mixed.heads == 0 || shape.head_dim == 0) return;
  if (parts.size() > 3 || angles.size() > 2 || tokens > INT32_MAX) {
    throw std::invalid_argument("move_heads takes up to 3 parts, 2 tables and 2^31 - 1 tokens, not " +
                                std::to_string(parts.size()) + ", " + std::to_string(angles.size()) + " and " +
                                std::to_string(tokens));
  }
  Job job = {{}, {}, unsigned(tokens), unsigned(shape.inner), 0, int(angles.size()), shape.head_dim, interleaved, join};
  std::copy(angles.begin(), angles.end(), job.angles);
  const OnStream on(stream);
  with_float_type(mixed.type, [&](auto element) {
    using T = decltype(element);
    unsigned begin = 0;
    bool sums = false;
    for (int p = 0; p < int(parts.size()); ++p) {
      const unsigned end = begin + parts[p].heads, share = parts[p].heads / groups;
      const bool wider = parts[p].type != mixed.type;
      Walk among(mixed, (mixed.heads / groups - share) * mixed.head, false), alone(parts[p], 0, wider);
      sums |= wider || parts[p].terms > 1;
      among.data += begin / groups * mixed.head * sizeof(T);
      const int table = std::min(p, job.tables - 1), width = p < 2 && table >= 0 ? angles[table].width : 0;
      job.parts[p] = {join ? alone : among, join ? among : alone, begin, end, (1u << 31) / std::max(share, 1u),
                      table, width};
      begin = end;
    }
    const bool in_packs = moves_in_packs<T>(job);
    if (!sums) return (in_packs ? launch<Copy<T, kPack>> : launch<Copy<T, 1>>)(job, begin, on);
    if constexpr (sizeof(T) == 2) {
      if (join && in_packs) return launch<Sum<T>>(job, begin, on);
    }
    throw std::invalid_argument("move_heads adds up parts only as it joins aligned packs to 16 bits");
  });
}

}  // namespace distfp8
