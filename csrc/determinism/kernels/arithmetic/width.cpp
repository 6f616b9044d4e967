// The build compiles this file once for each instruction set, with SAMESTEP_WIDTH as its name.
//
// The headers below put all their code into a namespace of that name. They must not use functions
// from outside it that the compiler may keep as copies, such as std::vector's: the linker would
// choose one copy for all callers, perhaps one with instructions that the CPU lacks.
#include "determinism/kernels/arithmetic/attention.h"
#include "determinism/kernels/arithmetic/draws.h"
#include "determinism/kernels/arithmetic/formulas.h"
#include "determinism/kernels/arithmetic/narrow_products.h"

namespace samestep::arithmetic {

namespace own = SAMESTEP_NAMESPACE;

extern const Arithmetic SAMESTEP_WIDTH = {.formula = own::formula_number,
                                          .apply = own::apply,
                                          .sum_blocks = own::sum_blocks,
                                          .wide_sum_blocks = own::wide_sum_blocks,
                                          .weigh = own::weigh,
                                          .copy = own::copy,
                                          .multiply = own::multiply,
                                          .multiply_narrow = own::multiply_narrow,
                                          .softmax = own::softmax,
                                          .softmax_backward = own::softmax_backward,
                                          .layer_norm = own::layer_norm,
                                          .layer_norm_backward = own::layer_norm_backward,
                                          .attend = own::attend,
                                          .attend_backward = own::attend_backward,
                                          .uniforms = own::uniforms};

}  // namespace samestep::arithmetic
