/* The kernels of a fused CPU program. instructions.py builds the instructions that `run` takes.
 *
 * An instruction is a loop nest over `shape`, and each operand has a stride for each loop. Arithmetic is written once,
 * for contiguous values of one type. An operand with another type or stride is first converted into a tile.
 */
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>
#ifdef __AVX__
#include <immintrin.h>
#endif

typedef float f32;
typedef double f64;
typedef int32_t i32;
typedef int64_t i64;
typedef uint8_t u8, b8; /* b8 is bool. */

enum { DIMS = 4, OPERANDS = 4, TILE = 512 };

typedef void Function(i64 count, void *out, const void *a, const void *b, const void *c);
typedef void Convert(i64 count, void *to, i64 to_stride, const void *from, i64 from_stride);

typedef struct {
    char *data;
    Convert *convert;  /* To a tile, or for the output from one. */
    i64 item, direct;  /* The bytes of a value in that tile, and whether the values can be used where they are. */
    i64 strides[DIMS]; /* In bytes. */
} Operand;

typedef struct Instruction {
    int (*kernel)(const struct Instruction *); /* Returns nonzero if an index is out of range. */
    Function *function;
    i64 split, count; /* The loop that threads share, or -1, and the number of operands. */
    i64 limit, step;  /* The size and stride of an indexed dimension. */
    i64 shape[DIMS];
    Operand operands[OPERANDS]; /* The output comes first. */
} Instruction;

static inline i64 min64(i64 a, i64 b) { return a < b ? a : b; }

static inline char *at(const Operand *x, i64 i, i64 j, i64 k, i64 l) {
    return x->data + i * x->strides[0] + j * x->strides[1] + k * x->strides[2] + l * x->strides[3];
}

#define SIMD _Pragma("omp simd")
#define EACH(index, dim) for (i64 index = 0; index < in->shape[dim]; index++)
#define EACH_TILE(index, dim) for (i64 index = 0; index < in->shape[dim]; index += TILE)
#define ALIGNED __attribute__((aligned(64)))

/* Conversions. */

#define CONVERT(To, From, value)                                                                  \
    void To##_from_##From(i64 count, void *to, i64 to_stride, const void *from, i64 from_stride) { \
        if (to_stride == sizeof(To) && from_stride == sizeof(From)) {                             \
            SIMD for (i64 i = 0; i < count; i++) {                                                \
                const From x = ((const From *)from)[i];                                           \
                ((To *)to)[i] = value;                                                            \
            }                                                                                     \
        } else if (to_stride == sizeof(To) && !from_stride) {                                     \
            const From x = *(const From *)from;                                                   \
            SIMD for (i64 i = 0; i < count; i++)((To *)to)[i] = value;                            \
        } else                                                                                    \
            for (; count--; to = (char *)to + to_stride, from = (const char *)from + from_stride) { \
                const From x = *(const From *)from;                                               \
                *(To *)to = value;                                                                \
            }                                                                                     \
    }
#define CONVERT_ALL(To, value) CONVERT(To, f32, value) CONVERT(To, f64, value) CONVERT(To, i64, value) CONVERT(To, b8, value)
CONVERT_ALL(f32, x) CONVERT_ALL(f64, x) CONVERT_ALL(i64, x) CONVERT_ALL(b8, x != 0)
CONVERT(f32, u8, x) CONVERT(f32, i32, x) CONVERT(i64, i32, x) CONVERT(i32, i32, x) CONVERT(u8, u8, x)

/* float32 functions that vectorise, to within a few units in the last place. */

static inline f32 from_bits(i32 bits) { f32 x; memcpy(&x, &bits, 4); return x; }
static inline i32 to_bits(f32 x) { i32 bits; memcpy(&bits, &x, 4); return bits; }
static inline f32 power_of_2(i32 n) { return from_bits((uint32_t)(n + 127) << 23); }
static inline f32 clamped(f32 x, f32 low, f32 high) { x = x < low ? low : x; return x > high ? high : x; }

/* With x = n ln 2 + r and |r| <= ln(2) / 2, returns exp(r) - 1. Adding 1.5 * 2^23 rounds to an integer. */
static inline f32 reduced_expm1(f32 x, i32 *n) {
    const f32 shifted = x * (f32)M_LOG2E + 0x1.8p23f, whole = shifted - 0x1.8p23f;
    const f32 r = x - whole * 0x1.62e4p-1f - whole * 0x1.7f7d1cp-20f; /* ln 2, in two parts */
    *n = (i32)((uint32_t)to_bits(shifted) - to_bits(0x1.8p23f));
    return r + r * r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040))))));
}

/* Results that would be denormal, and so slow, are 0. */
static inline f32 exp_32(f32 x) {
    i32 n;
    const f32 p = reduced_expm1(clamped(x, -86, 89), &n);
    return x < -86 ? 0 : (2 * p + 2) * power_of_2(n - 1);
}

static inline f32 expm1_32(f32 x) {
    i32 n;
    const f32 p = reduced_expm1(clamped(x, -20, 89), &n), half = power_of_2(n - 1);
    return 2 * (half * p + (half - 0.5f));
}

static inline f32 tanh_32(f32 x) {
    i32 n;
    const f32 p = reduced_expm1(clamped(x + x, -20, 20), &n), scale = power_of_2(n), e = scale * p + (scale - 1);
    return e / (e + 2);
}

/* With x = 2^n m and m near 1, ln m = 2 atanh((m - 1) / (m + 1)). */
static inline f32 log_32(f32 x) {
    const i32 bits = to_bits(x < 0x1p-126f ? x * 0x1p23f : x) & 0x7fffffff, n = (bits - to_bits(M_SQRT1_2)) >> 23;
    const f32 m = from_bits(bits - n * (1 << 23)), s = (m - 1) / (m + 1), q = s * s;
    const f32 series = 2 * s * (1 + q * (1.f / 3 + q * (1.f / 5 + q * (1.f / 7 + q * (1.f / 9)))));
    const f32 y = ((f32)n - (x < 0x1p-126f ? 23.f : 0.f)) * (f32)M_LN2 + series;
    const f32 special = x == 0 ? -INFINITY : x > 0 ? INFINITY : NAN;
    return (x > 0) & (x < INFINITY) ? y : special;
}

/* Elementwise functions. The output may be one of the inputs. */

#define DEFINE(name, T, Out, A, loads, value)                                                  \
    void name##_##T(i64 count, void *out, const void *as, const void *bs, const void *cs) {    \
        SIMD for (i64 i = 0; i < count; i++) {                                                 \
            const A a = ((const A *)as)[i];                                                    \
            loads((Out *)out)[i] = value;                                                      \
        }                                                                                      \
    }
#define LOAD(T, x) const T x = ((const T *)x##s)[i];
#define UNARY(name, T, value) DEFINE(name, T, T, T, , value)
#define BINARY(name, T, value) DEFINE(name, T, T, T, LOAD(T, b), value)
#define TERNARY(name, T, value) DEFINE(name, T, T, T, LOAD(T, b) LOAD(T, c), value)
#define COMPARISON(name, T, value) DEFINE(name, T, b8, T, LOAD(T, b), value)

#define ANY_TYPE(T)                                                                            \
    BINARY(min, T, (a < b) | (a != a) ? a : b) BINARY(max, T, (a > b) | (a != a) ? a : b)      \
    COMPARISON(eq, T, a == b) COMPARISON(ne, T, a != b)                                        \
    DEFINE(where, T, T, b8, LOAD(T, b) LOAD(T, c), a ? b : c)
#define NUMBER(T)                                                                              \
    ANY_TYPE(T) BINARY(add, T, a + b) BINARY(sub, T, a - b) BINARY(mul, T, a * b)              \
    COMPARISON(lt, T, a < b) COMPARISON(le, T, a <= b)
#define FLOAT(T, suffix)                                                                       \
    NUMBER(T) BINARY(div, T, a / b) TERNARY(muladd, T, a + b * c)                              \
    UNARY(abs, T, fabs##suffix(a)) UNARY(sqrt, T, sqrt##suffix(a))                             \
    UNARY(sign, T, (a > 0 ? (T)1 : 0) - (a < 0 ? (T)1 : 0))                                    \
    TERNARY(lerp, T, (fabs##suffix(c) < (T)0.5 ? a : b) + (fabs##suffix(c) < (T)0.5 ? c : c - 1) * (b - a))
ANY_TYPE(b8) NUMBER(i64) FLOAT(f32, f) FLOAT(f64, )
UNARY(exp, f32, exp_32(a)) UNARY(expm1, f32, expm1_32(a)) UNARY(log, f32, log_32(a))
UNARY(tanh, f32, tanh_32(a)) UNARY(sigmoid, f32, 1 / (1 + exp_32(-a)))
UNARY(relu, f32, a < 0 ? 0 : a) UNARY(elu, f32, (a < 0 ? 0 : a) + expm1_32(a > 0 ? 0 : a))
/* From the gradient and the activation's output. */
BINARY(tanh_backward, f32, a * (1 - b * b)) BINARY(sigmoid_backward, f32, a * (1 - b) * b)
BINARY(relu_backward, f32, b <= 0 ? 0 : a) BINARY(elu_backward, f32, a * ((b > 0 ? 0 : b) + 1))

/* Kernels. */

int copy(const Instruction *in) {
    const Operand *to = in->operands, *from = to + 1;
    EACH(i, 0) EACH(j, 1) EACH(k, 2)
        if (to->direct && from->direct)
            memmove(at(to, i, j, k, 0), at(from, i, j, k, 0), in->shape[3] * to->item);
        else
            from->convert(in->shape[3], at(to, i, j, k, 0), to->strides[3], at(from, i, j, k, 0), from->strides[3]);
    return 0;
}

static inline void fill(const Operand *x, i64 count, char *tile, const char *from) {
    x->convert(count, tile, x->item, from, x->strides[3]);
}

static inline const char *load(const Operand *x, i64 count, char *tile, const char *from) {
    if (!x->direct) fill(x, count, tile, from);
    return x->direct ? from : tile;
}

int map(const Instruction *in) {
    char tiles[OPERANDS][TILE * 8] ALIGNED;
    const char *values[OPERANDS] = {0}, *repeated[OPERANDS] = {0};
    const Operand *out = in->operands;
    EACH(i, 0) EACH(j, 1) EACH(k, 2) EACH_TILE(l, 3) {
        const i64 count = min64(TILE, in->shape[3] - l);
        for (int n = 1; n < in->count; n++) {
            const char *from = at(out + n, i, j, k, l);
            if (from != repeated[n]) values[n] = load(out + n, count, tiles[n], from);
            if (!l && !out[n].strides[3]) repeated[n] = from; /* The first tile is the longest. */
        }
        char *to = at(out, i, j, k, l);
        in->function(count, out->direct ? to : tiles[0], values[1], values[2], values[3]);
        if (!out->direct) out->convert(count, to, out->strides[3], tiles[0], out->item);
    }
    return 0;
}

/* Reduces loop 2. The rows are summed in blocks, to limit the rounding error. */
int reduce_rows(const Instruction *in) {
    enum { BLOCK = 128 };
    char total[TILE * 8] ALIGNED, block[TILE * 8] ALIGNED, tile[TILE * 8] ALIGNED;
    const Operand *out = in->operands, *x = out + 1;
    EACH(i, 0) EACH(j, 1) EACH_TILE(l, 3) {
        const i64 count = min64(TILE, in->shape[3] - l);
        for (i64 first = 0; first < in->shape[2]; first += BLOCK) {
            char *sum = first ? block : total;
            fill(x, count, sum, at(x, i, j, first, l));
            for (i64 k = first + 1; k < min64(first + BLOCK, in->shape[2]); k++)
                in->function(count, sum, sum, load(x, count, tile, at(x, i, j, k, l)), 0);
            if (first) in->function(count, total, total, block, 0);
        }
        out->convert(count, at(out, i, j, 0, l), out->strides[3], total, out->item);
    }
    return 0;
}

/* Reduces loop 3: the tiles into one, and that one by halves. */
int reduce_each_row(const Instruction *in) {
    char total[TILE * 8] ALIGNED, tile[TILE * 8] ALIGNED;
    const Operand *out = in->operands, *x = out + 1;
    EACH(i, 0) EACH(j, 1) EACH(k, 2) {
        i64 left = min64(TILE, in->shape[3]);
        fill(x, left, total, at(x, i, j, k, 0));
        for (i64 l = TILE; l < in->shape[3]; l += TILE) {
            const i64 count = min64(TILE, in->shape[3] - l);
            in->function(count, total, total, load(x, count, tile, at(x, i, j, k, l)), 0);
        }
        for (; left > 1; left -= left / 2) in->function(left / 2, total, total, total + (left - left / 2) * x->item, 0);
        out->convert(1, at(out, i, j, k, 0), 0, total, 0);
    }
    return 0;
}

/* Kernels for contiguous rows of float32, along loop 3. An operand has a row of values, or one value for each row. */

#define ROWWISE(name)                                                                 \
    int name(const Instruction *in) {                                                 \
        const i64 count = in->shape[3];                                               \
        EACH(i, 0) EACH(j, 1) EACH(k, 2) {                                            \
            f32 *rows[OPERANDS] = {0};                                                \
            for (int n = 0; n < in->count; n++) rows[n] = (f32 *)at(in->operands + n, i, j, k, 0); \
            name##_row(count, rows[0], rows[1], rows[2], rows[3]);                    \
        }                                                                             \
        return 0;                                                                     \
    }
#define ROW(name, a, b, c)                                                                             \
    static inline void name##_row(i64 count, f32 *out, const f32 *a, const f32 *b, const f32 *c);      \
    ROWWISE(name)                                                                                      \
    static inline void name##_row(i64 count, f32 *out, const f32 *a, const f32 *b, const f32 *c)

ROW(row_add, x, b, c) {
    f32 sum = 0;
#pragma omp simd reduction(+ : sum)
    for (i64 l = 0; l < count; l++) sum += x[l];
    *out = sum;
}

ROW(row_max, x, b, c) {
    f32 largest = -INFINITY;
    i32 nans = 0;
#pragma omp simd reduction(max : largest) reduction(| : nans)
    for (i64 l = 0; l < count; l++) largest = x[l] > largest ? x[l] : largest, nans |= x[l] != x[l];
    *out = nans ? NAN : largest;
}

ROW(row_variance, x, mean, c) {
    const f32 center = *mean;
    f32 sum = 0;
#pragma omp simd reduction(+ : sum)
    for (i64 l = 0; l < count; l++) sum += (x[l] - center) * (x[l] - center);
    *out = sum / count;
}

ROW(row_standardize, x, mean, inverse_std) {
    const f32 center = *mean, factor = *inverse_std;
    SIMD for (i64 l = 0; l < count; l++) out[l] = (x[l] - center) * factor;
}

/* From the gradient of the standardised row y. */
ROW(row_standardize_backward, grad, y, inverse_std) {
    const f32 factor = *inverse_std;
    f32 mean = 0, along_y = 0;
#pragma omp simd reduction(+ : mean, along_y)
    for (i64 l = 0; l < count; l++) mean += grad[l], along_y += grad[l] * y[l];
    mean /= count, along_y /= count;
    SIMD for (i64 l = 0; l < count; l++) out[l] = (grad[l] - mean - y[l] * along_y) * factor;
}

/* The operands are the output, the values and the indices. */
#define INDEXED(name, T, statement)                                                               \
    int name##_##T(const Instruction *in) {                                                       \
        const Operand to = in->operands[0], from = in->operands[1], indices = in->operands[2];    \
        const i64 limit = in->limit, step = in->step, count = in->shape[3];                       \
        EACH(i, 0) EACH(j, 1) EACH(k, 2) for (i64 l = 0; l < count; l++) {                        \
            const i64 index = *(i64 *)at(&indices, i, j, k, l);                                   \
            if (index < -limit || index >= limit) return 1;                                       \
            char *out = at(&to, i, j, k, l), *x = at(&from, i, j, k, l);                          \
            const i64 offset = (index < 0 ? index + limit : index) * step;                        \
            statement;                                                                            \
        }                                                                                         \
        return 0;                                                                                 \
    }
#define GATHER(T) INDEXED(gather, T, *(T *)out = *(T *)(x + offset))
GATHER(f32) GATHER(b8)
INDEXED(scatter, f32, *(f32 *)(out + offset) = *(f32 *)x)
INDEXED(scatter_add, f32, *(f32 *)(out + offset) += *(f32 *)x)
INDEXED(gather_rows, u8, memcpy(out, x + offset, count); break)

/* Pixels mostly come in whole rows that share an index. */
int gather_u8(const Instruction *in) {
    const Operand *to = in->operands, *from = to + 1, *indices = to + 2;
    return (to->direct && from->direct && !indices->strides[3] ? gather_rows_u8 : gather_b8)(in);
}

/* Matrix multiplication. The sums of ROWS rows by SPAN vectors stay in registers. */

#if defined(__AVX512F__)
enum { LANES = 16, SPAN = 4 };
#elif defined(__AVX__)
enum { LANES = 8, SPAN = 2 };
#else
enum { LANES = 4, SPAN = 2 };
#endif
enum { ROWS = 6, NARROW_ROWS = 8, WIDTH = SPAN * LANES, BLOCK_ROWS = 384, BLOCK_DEPTH = 128 };
typedef f32 Vector __attribute__((vector_size(4 * LANES), aligned(4)));

typedef struct {
    const f32 *a, *b, *addend; /* The addend may be null. */
    f32 *out;
    i64 a_row, a_step, b_step, addend_row, out_row, rows, depth;
} Product;

#define UNROLL _Pragma("GCC unroll 8")

/* Rows past the end repeat the last one, and are not stored. */
static inline __attribute__((always_inline)) void multiply(const Product *p, const int height, const int span) {
    const i64 a_step = p->a_step, b_step = p->b_step;
    for (i64 first = 0; first < p->rows; first += height) {
        Vector sums[NARROW_ROWS][SPAN];
        const f32 *a[NARROW_ROWS], *b = p->b;
        UNROLL for (int r = 0; r < height; r++) {
            const i64 row = min64(first + r, p->rows - 1);
            a[r] = p->a + row * p->a_row;
            UNROLL for (int v = 0; v < span; v++)
                sums[r][v] = p->addend ? ((const Vector *)(p->addend + row * p->addend_row))[v] : (Vector){0};
        }
        for (i64 k = 0, end = p->depth * a_step; k != end; k += a_step, b += b_step)
            UNROLL for (int r = 0; r < height; r++)
                UNROLL for (int v = 0; v < span; v++) sums[r][v] += a[r][k] * ((const Vector *)b)[v];
        UNROLL for (int r = 0; r < height; r++)
            if (first + r < p->rows)
                UNROLL for (int v = 0; v < span; v++)((Vector *)(p->out + (first + r) * p->out_row))[v] = sums[r][v];
    }
}

static __attribute__((noinline)) void multiply_wide(const Product *p) { multiply(p, ROWS, SPAN); }
static __attribute__((noinline)) void multiply_narrow(const Product *p) { multiply(p, NARROW_ROWS, 1); }

/* to[r][c] = from[c][r], for 8 rows and 8 columns. */
static inline void transpose_8(f32 *to, i64 to_row, const f32 *from, i64 from_row) {
#ifdef __AVX__
    for (int half = 0; half < 8; half += 4) {
        __m256 x[4];
        UNROLL for (int c = 0; c < 4; c++) x[c] = _mm256_loadu2_m128(from + (c + 4) * from_row + half, from + c * from_row + half);
        const __m256 a = _mm256_unpacklo_ps(x[0], x[1]), b = _mm256_unpacklo_ps(x[2], x[3]);
        const __m256 c = _mm256_unpackhi_ps(x[0], x[1]), d = _mm256_unpackhi_ps(x[2], x[3]);
        _mm256_storeu_ps(to + half * to_row, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps(to + (half + 1) * to_row, _mm256_shuffle_ps(a, b, 0xee));
        _mm256_storeu_ps(to + (half + 2) * to_row, _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps(to + (half + 3) * to_row, _mm256_shuffle_ps(c, d, 0xee));
    }
#else
    for (int r = 0; r < 8; r++)
        for (int c = 0; c < 8; c++) to[r * to_row + c] = from[c * from_row + r];
#endif
}

/* Into contiguous rows. The strides are in floats. */
static void copy_block(f32 *to, i64 to_row, const f32 *from, i64 from_row, i64 from_step, i64 rows, i64 columns) {
    if (from_step == 1 && columns >= LANES) {
        for (i64 r = 0; r < rows; r++) memcpy(to + r * to_row, from + r * from_row, 4 * columns);
        return;
    }
    const i64 whole_rows = from_row == 1 ? rows / 8 * 8 : 0, whole_columns = columns / 8 * 8;
    for (i64 first = 0; first < whole_rows; first += BLOCK_DEPTH)
        for (i64 c = 0; c < whole_columns; c += 8)
            for (i64 r = first; r < min64(first + BLOCK_DEPTH, whole_rows); r += 8)
                transpose_8(to + r * to_row + c, to_row, from + r + c * from_step, from_step);
    for (i64 c = 0; c < columns; c++)
        for (i64 r = c < whole_columns ? whole_rows : 0; r < rows; r++)
            to[r * to_row + c] = from[r * from_row + c * from_step];
}

/* A copy of float32 whose source is contiguous along loop 2, and whose output along loop 3. */
int transpose(const Instruction *in) {
    const Operand *to = in->operands, *from = to + 1;
    EACH(i, 0) EACH(j, 1)
        copy_block((f32 *)at(to, i, j, 0, 0), to->strides[2] / 4, (f32 *)at(from, i, j, 0, 0), 1, from->strides[3] / 4,
                   in->shape[2], in->shape[3]);
    return 0;
}

/* out = function(addend + a b), over the loops (none, rows, columns, depth). The operands are out, a, b and any addend.
 * The columns of out and of the addend are contiguous. */
int matmul(const Instruction *in) {
    f32 panel[BLOCK_DEPTH * WIDTH] ALIGNED, edge[BLOCK_ROWS * LANES] ALIGNED;
    const Operand *out = in->operands, *a = out + 1, *b = out + 2, *addend = in->count > 3 ? out + 3 : 0;
    const i64 columns = in->shape[2];
    for (i64 i = 0; i < in->shape[1]; i += BLOCK_ROWS) {
        const i64 rows = min64(BLOCK_ROWS, in->shape[1] - i);
        for (i64 k = 0; k < in->shape[3]; k += BLOCK_DEPTH)
            for (i64 j = 0, width; j < columns; j += width) {
                const Operand *start = k ? out : addend;
                width = columns - j >= WIDTH ? WIDTH : min64(LANES, columns - j);
                Product p = {
                    (f32 *)at(a, 0, i, 0, k), (f32 *)at(b, 0, 0, j, k), start ? (f32 *)at(start, 0, i, j, 0) : 0,
                    (f32 *)at(out, 0, i, j, 0), a->strides[1] / 4, a->strides[3] / 4, b->strides[3] / 4,
                    start ? start->strides[1] / 4 : 0, out->strides[1] / 4, rows, min64(BLOCK_DEPTH, in->shape[3] - k),
                };
                const i64 padded = width == WIDTH ? WIDTH : LANES;
                if (width < LANES) memset(panel, 0, 4 * LANES * p.depth);
                /* A long stride would crowd a few sets of the cache, which matters only if the panel is used often. */
                if (width < LANES || b->strides[2] != 4 || (p.b_step > 2 * WIDTH && rows > 8 * ROWS)) {
                    copy_block(panel, padded, p.b, p.b_step, b->strides[2] / 4, p.depth, width);
                    p.b = panel, p.b_step = padded;
                }
                if (width >= LANES) {
                    (width == WIDTH ? multiply_wide : multiply_narrow)(&p);
                    continue;
                }
                Product whole = p; /* The last columns go through whole vectors. */
                whole.out = edge, whole.out_row = whole.addend_row = LANES;
                if (p.addend) {
                    whole.addend = memset(edge, 0, 4 * LANES * rows);
                    copy_block(edge, LANES, p.addend, p.addend_row, 1, rows, width);
                }
                multiply_narrow(&whole);
                copy_block(p.out, p.out_row, edge, LANES, 1, rows, width);
            }
        const i64 together = out->strides[1] == 4 * columns ? rows : 1;
        for (i64 r = i; in->function && r < i + rows; r += together)
            in->function(together * columns, at(out, 0, r, 0, 0), at(out, 0, r, 0, 0), 0, 0);
    }
    return 0;
}

static int run_shared(const Instruction *in, int threads) {
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        Instruction part = *in;
        const i64 size = in->shape[in->split], thread = omp_get_thread_num(), team = omp_get_num_threads();
        const i64 first = size * thread / team;
        part.shape[in->split] = size * (thread + 1) / team - first;
        for (int n = 0; n < in->count; n++) part.operands[n].data += first * in->operands[n].strides[in->split];
        failed = part.shape[in->split] && part.kernel(&part);
    }
    return failed;
}

int run(const Instruction *in, i64 count, int threads) {
    for (const Instruction *end = in + count; in < end; in++)
        if (threads > 1 && in->split >= 0 ? run_shared(in, threads) : in->kernel(in)) return 1;
    return 0;
}
