// The special functions, in double. special_formulas.py has the same methods for the CPU.
//
// Each is out of line, so that a kernel has one copy of it. An order is a whole number that is held
// as a float, and one that is out of range gives NaN.
#pragma once
#include "../../elementwise/elementary.cuh"

constexpr int MOST_POLYGAMMA_ORDER = 100, MOST_ORDER = 16;
constexpr double ROOT_HALF = 0.7071067811865476, ROOT_TWO_PI = 2.5066282746310007;

__device__ inline bool is_order(double n, int most = MOST_ORDER) { return n >= 0 && n < most + 1; }

// Error functions and the normal distribution

__device__ __noinline__ inline double scaled_erfc(double x) { return erfcx(x); }
__device__ __noinline__ inline double inverse_erf(double x) { return erfinv(x); }
__device__ __noinline__ inline double inverse_erfc(double x) { return erfcinv(x); }

__device__ __noinline__ inline double inverse_ndtr(double p) {
  // Near 1/2, 2 p - 1 is exact and keeps the small result accurate.
  return (p > 0.25 && p < 0.75 ? inverse_erf(2 * p - 1) : -inverse_erfc(2 * p)) / ROOT_HALF;
}

__device__ __noinline__ inline double log_ndtr(double x) {
  if (x < -1) return log(scaled_erfc(-x * ROOT_HALF) / 2) - x * (x / 2);
  return log1p(-normcdf(-x));
}

__device__ inline double normal_hazard(double z) {
  return 0.7978845608028654 / scaled_erfc(z * ROOT_HALF);
}

__device__ __noinline__ inline double tail_fraction(double z, double level) {
  if (!(z >= 2 && is_order(level))) return not_a_number();
  const double root = 19 / z + sqrt(floor(level));
  double fraction = 0;
#pragma unroll 1
  for (int n = int(root * root) + 12; n >= int(level); --n) fraction = n / (z + fraction);
  return fraction;
}

__device__ __noinline__ inline double logit(double p) {
  return p > 0.25 && p < 0.75 ? log1p((2 * p - 1) / (1 - p)) : log(p / (1 - p));
}

template <class Real> __device__ Real entropy_term(Real p) {
  return p < 0 ? -infinity<Real>() : p == 0 ? 0 : -p * log(p);
}

// Gamma functions

// The Bernoulli numbers B(2), B(4), ... Series in 1 / x with them are exact from ASYMPTOTIC on.
constexpr int BERNOULLI_COUNT = 8, ASYMPTOTIC = 12;
__constant__ double BERNOULLI[BERNOULLI_COUNT] = {
    1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6, -3617. / 510};

__device__ inline bool is_pole(double x) { return x <= 0 && x == floor(x); }

__device__ __noinline__ inline double log_gamma(double x) { return isinf(x) ? x : lgamma(x); }
__device__ __noinline__ inline double gamma_function(double x) {
  return x < 0 && is_pole(x) ? not_a_number() : tgamma(x);
}

// Steps through `value` = x^-p - (x + gap)^-p for p = 1, 2, ..., as sums of positive terms.
struct PowerDrop {
  double near, far, term, value;
  __device__ PowerDrop(double x, double gap)
      : near(1 / x), far(1 / (x + gap)), term(near / (1 + x / gap)), value(term) {}
  __device__ double advance(int powers) {
#pragma unroll 1
    for (; powers > 0; --powers) term *= far, value = value * near + term;
    return value;
  }
};

// The sum of (x + k)^-(n + 1) - (x + gap + k)^-(n + 1) over k >= 0, by the Euler-Maclaurin formula.
// x is positive. With an infinite gap it is Hurwitz's zeta function.
__device__ __noinline__ inline double zeta_drop(double x, double gap, int n) {
  double total = 0;
#pragma unroll 1
  for (; x < ASYMPTOTIC + 1 + n; x += 1) {
    const double term = PowerDrop(x, gap).advance(n);
    // 1 / x overflows for a subnormal x, and then meets a 0.
    total += term == term ? term : infinity<double>();
  }
  PowerDrop drop(x, gap);
  double tail = n ? drop.advance(n - 1) / n : log1p(gap / x);
  tail += drop.advance(n > 0) / 2;
  double factor = (n + 1) / 2.;
#pragma unroll 1
  for (int k = 1; k <= BERNOULLI_COUNT; ++k) {
    tail += BERNOULLI[k - 1] * factor * drop.advance(k > 1 ? 2 : 1);
    factor *= double((n + 2 * k) * (n + 2 * k + 1)) / ((2 * k + 1) * (2 * k + 2));
  }
  return total + tail;
}

// For x >= 0. It is measured from its one positive root, so that it is accurate there.
__device__ inline double positive_digamma(double x) {
  constexpr double ROOT = 1.4616321449683622, ROOT_REST = 9.549995429965697e-17;
  const double gap = x - ROOT - ROOT_REST;
  return isinf(x) ? x : copysign(zeta_drop(fmin(x, ROOT), fabs(gap), 0), gap);
}

__device__ inline double hurwitz_zeta(double x, int n) {
  return isinf(x) ? 0 : zeta_drop(x, infinity<double>(), n);
}

// (-1)^n n!
__device__ inline double signed_factorial(int n) {
  double result = 1;
#pragma unroll 1
  for (; n > 0; --n) result *= -n;
  return result;
}

__device__ __noinline__ inline double polygamma(double x, double order) {
  if (x != x || !is_order(order, MOST_POLYGAMMA_ORDER)) return not_a_number();
  const int n = order;
  if (n == 0) {
    if (is_pole(x)) return x == 0 ? -1 / x : not_a_number();
    return positive_digamma(x > 0 ? x : 1 - x) - (x > 0 ? 0 : PI * cospi(x) / sinpi(x));
  }
  if (x > 0) return -signed_factorial(n) * hurwitz_zeta(x, n);
  if (is_pole(x)) return isinf(x) ? not_a_number() : -signed_factorial(n) * infinity<double>();
  // The sum over all of x's lattice, less the terms to the left of x.
  const double side = n % 2 ? 1 : -1;
  const double lattice = hurwitz_zeta(x - floor(x), n) + side * hurwitz_zeta(ceil(x) - x, n);
  return -signed_factorial(n) * (lattice - side * hurwitz_zeta(1 - x, n));
}

__device__ __noinline__ inline double polygamma_rise(double x, double gap, double order) {
  if (!is_order(order)) return not_a_number();
  if (x > 0 && gap > 0 && is_finite(x + gap)) {
    return signed_factorial(order) * zeta_drop(x, gap, order);
  }
  return polygamma(x + gap, order) - polygamma(x, order);
}

__device__ inline double stirling_rest(double x) {
  const double step = 1 / (x * x);
  double total = 0;
#pragma unroll
  for (int k = BERNOULLI_COUNT; k > 0; --k) {
    total = total * step + BERNOULLI[k - 1] * (1. / (2 * k * (2 * k - 1)));
  }
  return total / x;
}

__device__ __noinline__ inline double log_beta(double a, double b) {
  double small = minimum(a, b), large = maximum(a, b);
  if (is_pole(large)) return infinity<double>();
  if (is_pole(small)) {
    if (!(large == floor(large) && small + large <= 0)) return infinity<double>();
    const double mirrored = 1 - small - large;
    small = fmin(mirrored, large), large = fmax(mirrored, large);
  }
  if (isinf(large) && small > 0) return -large;
  const double both = small + large;
  if (!(large >= ASYMPTOTIC && both >= ASYMPTOTIC)) {
    return log_gamma(small) - (log_gamma(both) - log_gamma(large));
  }
  const double rests = stirling_rest(large) - stirling_rest(both);
  const double shared = rests - (large - 0.5) * log1p(small / large);
  if (small < ASYMPTOTIC) return shared + log_gamma(small) - small * (log(both) - 1);
  const double own = stirling_rest(small) - small * log1p(large / small);
  return shared + own + log(2 * PI / small) / 2;
}

// Modified Bessel functions

// The sum of a series of terms of one sign. `ratio(k)` leads from term k to the next.
template <class Ratio> __device__ double summed(double term, int most, Ratio ratio) {
  double total = term;
#pragma unroll 1
  for (int k = 0; k < most && fabs(term) > 1e-17 * fabs(total); ++k) total += term *= ratio(k);
  return total;
}

__device__ __noinline__ inline double i0e_derivative(double x, double order) {
  if (!(x >= 0 && is_order(order))) return not_a_number();
  const int n = order;
  const bool is_near = x < 25 + 2 * n;
  double first = is_near ? exp(-2 * x) : 1 / (ROOT_TWO_PI * sqrt(x));
#pragma unroll 1
  for (int k = 0; k < n; ++k) first *= -(k + 0.5) / (is_near ? (k + 1) / 2. : x);
  if (is_near) {
    return summed(first, 300, [&](int k) { return x * (2 * k + 1) / ((k + 1) * (k + n + 1)); });
  }
  return summed(first, 32, [&](int k) { return (k + 0.5) * (k + n + 0.5) / ((2 * k + 2) * x); });
}

__device__ __noinline__ inline double i0_derivative(double x, double order) {
  if (x != x || !is_order(order)) return not_a_number();
  const int n = order, half = (n + 1) / 2;
  const double size = fmin(fabs(x), 800.);
  double result = 0;
  if (size < 25 + 2 * n) {
    double first = n % 2 ? size : 1;
#pragma unroll 1
    for (int k = 0; k < half; ++k) first *= (k + 0.5) / (k + 1);
    result = summed(first, 300, [&](int k) {
      const int m = 2 * (k + half);
      return size * size * (m + 1) / ((m + 2) * (m - n + 1) * (m - n + 2));
    });
  } else {
    double ways = 1;
#pragma unroll 1
    for (int k = 0; k <= n; ++k) {
      result += ways * i0e_derivative(size, k);
      ways = ways * (n - k) / (k + 1);
    }
    const double growth = exp(size / 2);
    result = result * growth * growth;
  }
  return n % 2 ? copysign(result, x) : result;
}

__device__ __noinline__ inline double bessel_i0(double x) {
  return fabs(x) < 700 ? cyl_bessel_i0(x) : i0_derivative(x, 0);
}

__device__ __noinline__ inline double bessel_i1(double x) {
  return fabs(x) < 700 ? cyl_bessel_i1(x) : i0_derivative(x, 1);
}

__device__ __noinline__ inline double bessel_i0e(double x) {
  return fabs(x) < 700 ? bessel_i0(x) * exp(-fabs(x)) : i0e_derivative(fabs(x), 0);
}

__device__ __noinline__ inline double bessel_i1e(double x) {
  if (fabs(x) < 700) return bessel_i1(x) * exp(-fabs(x));
  return copysign(i0e_derivative(fabs(x), 0) + i0e_derivative(fabs(x), 1), x);
}
