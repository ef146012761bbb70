// The cuBLASLt that torch has loaded, called with no header and no link to it. These few values are fixed by its ABI.
#include <dlfcn.h>

#include "common/launch.cuh"
#include "gemm/api.h"

namespace distfp8 {
namespace {

enum : int { kTransposeA = 3, kEpilogue = 7, kBias = 8, kScaleA = 17, kScaleB = 18, kFastSums = 25, kBiasType = 26 };
enum : int { kMostWorkspace = 1, kAlignmentOfA = 5, kAlignmentOfD = 8 };
constexpr int kTransposed = 1, kAddsBias = 4, kComputesInFp32 = 68, kFp32 = 0;
constexpr int kTypes[] = {0, 2, 14, 28, 29};  // `cudaDataType`, by `Type`

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int unused[6];
};

void* library = nullptr;

auto function(const char* name) {
  void* found = library ? dlsym(library, name) : nullptr;
  if (!found) throw std::runtime_error(std::string("cuBLASLt has no ") + name);
  return [found, name](auto... arguments) {
    if (const int status = reinterpret_cast<int (*)(decltype(arguments)...)>(found)(arguments...))
      throw std::runtime_error(std::string(name) + " failed with status " + std::to_string(status));
  };
}

template <class Value>
void set(void* description, int attribute, Value value) {
  static const auto setter = function("cublasLtMatmulDescSetAttribute");
  setter(description, attribute, &value, sizeof(value));
}

// cuBLASLt is column-major, so it sees a matrix's transpose.
void* layout_of(const Matrix& m) {
  static const auto create = function("cublasLtMatrixLayoutCreate");
  void* layout;
  create(&layout, kTypes[int(m.type)], uint64_t(m.columns), uint64_t(m.rows), m.rows == 1 ? m.columns : m.stride);
  return layout;
}

void* preference() {
  static void* const made = [] {
    void* preference;
    const size_t workspace = size_t(1) << 20;  // as PyTorch allows
    const uint32_t alignment = 16;
    function("cublasLtMatmulPreferenceCreate")(&preference);
    const auto prefer = function("cublasLtMatmulPreferenceSetAttribute");
    prefer(preference, int(kMostWorkspace), &workspace, sizeof(workspace));
    for (int each = kAlignmentOfA; each <= kAlignmentOfD; ++each) prefer(preference, each, &alignment, sizeof(alignment));
    return preference;
  }();
  return made;
}

}  // namespace

struct LibraryGemm::State {
  void *handle, *description = nullptr, *a = nullptr, *b = nullptr, *out = nullptr;
  Heuristic chosen;

  ~State() {
    static const auto destroy_layout = function("cublasLtMatrixLayoutDestroy");
    static const auto destroy = function("cublasLtMatmulDescDestroy");
    for (void* layout : {a, b, out}) {
      if (layout) destroy_layout(layout);
    }
    if (description) destroy(description);
  }
};

bool find_cublas(const std::string& name) { return (library = dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD)); }

// It computes out.T = b @ a.T, so its A is our b.
LibraryGemm::LibraryGemm(Address handle, Matrix a, Matrix b, Matrix out, bool biased, bool fast, int device)
    : state(std::make_shared<State>()) {
  static const auto create = function("cublasLtMatmulDescCreate"), choose = function("cublasLtMatmulAlgoGetHeuristic");
  const OnStream on({device, 0});
  State& s = *state;
  s.handle = reinterpret_cast<void*>(handle);
  create(&s.description, kComputesInFp32, kFp32);
  s.a = layout_of(a), s.b = layout_of(b), s.out = layout_of(out);
  const Address aligned = 16;  // the choice depends on which addresses there are, and on how they are aligned
  set(s.description, kTransposeA, kTransposed), set(s.description, kFastSums, int8_t(fast));
  set(s.description, kScaleA, aligned), set(s.description, kScaleB, aligned);
  if (biased) {
    set(s.description, kEpilogue, kAddsBias), set(s.description, kBiasType, kTypes[int(out.type)]);
    set(s.description, kBias, aligned);
  }
  int found = 0;
  choose(s.handle, s.description, s.b, s.a, s.out, s.out, preference(), 1, &s.chosen, &found);
  if (!found) throw std::runtime_error("cuBLASLt has no algorithm for this product");
}

int64_t LibraryGemm::workspace_bytes() const { return state->chosen.workspace_bytes; }

void gemm_by_library(LibraryGemm gemm, Operand a, Operand b, Address out, Address bias, Address workspace, Stream stream) {
  static const auto multiply = function("cublasLtMatmul");
  const OnStream on(stream);
  const LibraryGemm::State& s = *gemm.state;
  const float one = 1, zero = 0;
  set(s.description, kScaleA, b.scale_inv), set(s.description, kScaleB, a.scale_inv);
  if (bias) set(s.description, kBias, bias);
  multiply(s.handle, s.description, &one, b.values.data, s.b, a.values.data, s.a, &zero, out, s.out, out, s.out,
           &s.chosen.algorithm[0], workspace, s.chosen.workspace_bytes, on.stream);
}

}  // namespace distfp8
