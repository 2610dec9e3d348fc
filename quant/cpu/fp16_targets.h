#pragma once

// Whether the Highway target being compiled converts fp16 in software. That is only right for
// finite values, so where infinity or NaN can occur, such a target goes through core/half.h
// instead.
#define SHARDWRIGHT_EMULATES_FP16 ((HWY_TARGET & (HWY_SSE2 | HWY_EMU128 | HWY_SCALAR)) != 0)
