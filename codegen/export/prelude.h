#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "this kernel relies on IEEE arithmetic: compile it without -ffast-math, -Ofast and -ffinite-math-only"
#endif

/* Only the multiply-adds that this file spells out are fused, whatever the flags. */
#if defined(__CUDACC__)
#elif defined(__clang__)
#pragma clang fp contract(off)
/* -ffp-contract=fast overrides the pragma. A product that is fused with the subtraction of 0 is rounded all the same. */
static float tir_unknown_zero __attribute__((used));
#define tir_rounded(product) ((product) - tir_unknown_zero)
#else
#pragma GCC optimize("fp-contract=off")
#endif

/* A program may leave a name unused, or compare a value with a number that its type cannot reach. */
#pragma GCC diagnostic ignored "-Wunused"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunknown-pragmas"
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wsign-compare"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wparentheses"
/* No vector crosses the edge of this file. */
#pragma GCC diagnostic ignored "-Wpsabi"
