// What attention over some of the keys keeps, so that more can be added.
#pragma once
#include "common.h"

// exp(logit - max_logit), where a logit of -Inf stands for no key, even if there is no other.
inline float relative_weight(float logit, float max_logit) {
  return as_type<uint>(logit) == 0xff800000 ? 0.0f : precise::exp(logit - max_logit);
}

// An empty range gives 0, and a NaN stays one.
inline float normalised(float sum, float exp_sum) { return magnitude_bits(exp_sum) ? sum / exp_sum : 0.0f; }
