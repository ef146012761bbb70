#include "attention/half/forward.cuh"
#include "attention/half/launch.cuh"

namespace distfp8 {

void attend_half(HalfPass pass, Visibility visibility, Dropout dropout, ScoreMod score_mod, WorkOrder order,
                 Stream stream) {
  using namespace half_attention;
  const OnStream on(stream);
  Problem p = problem_of(pass, dropout, score_mod, order);
  p.results[0] = pass.out;
  check(cudaMemsetAsync(p.taken, 0, sizeof(int), on.stream), "attention");
  with_shape<Pass::forward>(pass, p, [&](auto shape) {
    launch<decltype(shape), Forward>(p, {pass.q}, {pass.k, pass.v}, visibility, order, on);
  });
}

}  // namespace distfp8
