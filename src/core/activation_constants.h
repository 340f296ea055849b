/* The formulas that CPU and GPU activations share.
 *
 * GELU is x times the normal distribution function. Its tail is formula 7.1.26 of Abramowitz and Stegun,
 * rescaled from erfc: with t = 1 / (1 + GELU_SCALE * |x|), tail = GELU_POLYNOMIAL(t) * exp(-x * x / 2), to
 * within 1e-7. The tanh form of GELU is x * sigmoid(GELU_TANH_ARGUMENT(x)). */
#pragma once

#define GELU_SCALE 0.23164189F
#define GELU_POLYNOMIAL(t) \
  ((t) *                   \
   (0.127414796F + (t) * (-0.142248368F + (t) * (0.710706871F + (t) * (-0.726576014F + (t)*0.530702715F)))))
#define GELU_TANH_ARGUMENT(x) ((x) * (1.59576912F + 0.0713548163F * (x) * (x)))
