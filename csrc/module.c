// The Python module sparsegrad._core. It checks arguments, releases the GIL and calls the core.
// Tensors arrive as DLPack capsules, and results go into the caller's tensors.
// sparsegrad/_core.pyi has the signatures.
#include <Python.h>
#include <sys/mman.h>

#include "accumulate.h"
#include "catchup.h"
#include "codec.h"
#include "cuda/constants.h"
#include "merge.h"
#include "norms.h"
#include "parallel.h"
#include "parcel.h"
#include "partition.h"
#include "select.h"
#include "shares.h"
#include "tensor.h"

#define FLAT_CAPSULE "sparsegrad.flat"
#define WRONG_LENGTH "a tensor has the wrong length"

#define FUNCTION(name) static PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args)

#define WITHOUT_GIL(statement)                      \
    do {                                            \
        PyThreadState *saved = PyEval_SaveThread(); \
        statement;                                  \
        PyEval_RestoreThread(saved);                \
    } while (0)

static PyObject *fail(sg_error error) {
    PyErr_SetString(PyExc_ValueError, error);
    return NULL;
}

static PyObject *done(sg_error error) { return error ? fail(error) : Py_NewRef(Py_None); }

// Converters for PyArg_ParseTuple's "O&".

static int as_kind(PyObject *capsule, sg_kind kind, sg_tensor *view) {
    const void *dlpack = PyCapsule_GetPointer(capsule, "dltensor");
    if (!dlpack) return 0;
    sg_error error = sg_view(dlpack, kind, view);
    if (error) PyErr_SetString(PyExc_TypeError, error);
    return !error;
}

static int as_floats(PyObject *from, void *to) { return as_kind(from, SG_ANY_FLOAT, to); }
static int as_float32(PyObject *from, void *to) { return as_kind(from, SG_ONLY_FLOAT32, to); }
static int as_float64(PyObject *from, void *to) { return as_kind(from, SG_ONLY_FLOAT64, to); }
static int as_int32(PyObject *from, void *to) { return as_kind(from, SG_ONLY_INT32, to); }
static int as_int64(PyObject *from, void *to) { return as_kind(from, SG_ONLY_INT64, to); }
static int as_bytes(PyObject *from, void *to) { return as_kind(from, SG_ONLY_UINT8, to); }

// Segments and places are both rows of four words. The view's length counts rows.
static int as_table(PyObject *from, void *to) {
    sg_tensor *table = to;
    if (!as_int64(from, table)) return 0;
    bool whole = table->length % 4 == 0;
    if (!whole) fail("expected a table of four columns");
    table->length /= 4;
    return whole;
}

typedef struct {
    sg_flat flat;
    PyObject *buffers;  // keeps the pieces' memory alive
    sg_piece pieces[];
} binding;

static int as_flat(PyObject *from, void *to) {
    const binding *bound = PyCapsule_GetPointer(from, FLAT_CAPSULE);
    if (bound) *(sg_flat *)to = bound->flat;
    return bound != NULL;
}

typedef struct {
    sg_flat flat;
    sg_piece only_piece;
} flat_or_vector;

static int as_flat_or_vector(PyObject *from, void *to) {
    flat_or_vector *source = to;
    if (PyCapsule_IsValid(from, FLAT_CAPSULE)) return as_flat(from, &source->flat);
    sg_tensor vector;
    if (!as_floats(from, &vector)) return 0;
    source->only_piece = (sg_piece){0, vector.length, NULL, vector.data, vector.dtype};
    source->flat = (sg_flat){&source->only_piece, 1, vector.length};
    return 1;
}

// Instruction sets.

FUNCTION(isa) { return PyArg_ParseTuple(args, "") ? PyUnicode_FromString(sg_isa->name) : NULL; }

FUNCTION(supported_isa) {
    int index;
    if (!PyArg_ParseTuple(args, "i", &index)) return NULL;
    const sg_kernels *isa = sg_supported_isa(index);
    return Py_BuildValue("z", isa ? isa->name : NULL);
}

FUNCTION(use_isa) {
    const char *name;
    return PyArg_ParseTuple(args, "s", &name) ? PyBool_FromLong(sg_use_isa(name)) : NULL;
}

// Threads.

FUNCTION(use_pool) {
    unsigned long long run, size;
    if (!PyArg_ParseTuple(args, "KK", &run, &size)) return NULL;
    sg_pool pool;
    memcpy((void *)&pool.run, &run, sizeof pool.run);
    memcpy((void *)&pool.size, &size, sizeof pool.size);
    sg_use_pool(pool);
    return done(NULL);
}

FUNCTION(threads) { return PyArg_ParseTuple(args, "") ? PyLong_FromLongLong(sg_threads()) : NULL; }

// Memory.

// Large buffers fill faster with huge pages, and scattered accesses to them miss the TLB less.
static void prefer_huge_pages(void *memory, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    const size_t huge = (size_t)1 << 21, skipped = -(uintptr_t)memory % huge, size = (size_t)bytes;
    if (size >= 2 * huge) madvise((char *)memory + skipped, size - skipped, MADV_HUGEPAGE);
#else
    (void)memory, (void)bytes;
#endif
}

static void *new_scratch(int64_t words) {
    void *scratch = PyMem_Malloc(8 * (size_t)words);
    if (scratch) prefer_huge_pages(scratch, 8 * words);
    return scratch;
}

FUNCTION(prefer_huge_pages) {
    sg_tensor memory;
    if (!PyArg_ParseTuple(args, "O&", as_bytes, &memory)) return NULL;
    prefer_huge_pages(memory.data, memory.length);
    return done(NULL);
}

// Whole passes.

static void unbind(PyObject *capsule) {
    binding *bound = PyCapsule_GetPointer(capsule, FLAT_CAPSULE);
    Py_DECREF(bound->buffers);
    PyMem_Free(bound);
}

static bool add_piece(binding *bound, const sg_place *place, const sg_tensor *residual,
                      PyObject *buckets) {
    sg_tensor bucket;
    PyObject *capsule = PyTuple_GetItem(buckets, place->bucket);
    if (!capsule || !as_floats(capsule, &bucket)) return false;
    sg_error error = sg_add_piece(&bound->flat, bound->pieces, place, residual, &bucket);
    if (error) fail(error);
    return !error;
}

FUNCTION(bind) {
    sg_tensor residual, table;
    PyObject *buckets;
    if (!PyArg_ParseTuple(args, "O&O!O&", as_float32, &residual, &PyTuple_Type, &buckets, as_table,
                          &table)) {
        return NULL;
    }
    binding *bound = PyMem_Malloc(sizeof(binding) + (size_t)table.length * sizeof(sg_piece));
    if (!bound) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(bound, FLAT_CAPSULE, unbind);
    if (!capsule) {
        PyMem_Free(bound);
        return NULL;
    }
    bound->flat = (sg_flat){bound->pieces, 0, 0};
    bound->buffers = Py_NewRef(args);
    for (int64_t i = 0; capsule && i < table.length; i++) {
        if (!add_piece(bound, (sg_place *)table.data + i, &residual, buckets)) Py_CLEAR(capsule);
    }
    return capsule ? Py_BuildValue("NL", capsule, (long long)bound->flat.length) : NULL;
}

FUNCTION(measure) {
    sg_flat flat;
    sg_tensor moments;
    int turn = -1;
    if (!PyArg_ParseTuple(args, "O&O&|i", as_flat, &flat, as_float64, &moments, &turn)) return NULL;
    if (moments.length != 3 * flat.piece_count) return fail(WRONG_LENGTH);
    WITHOUT_GIL(sg_measure(&flat, turn, moments.data));
    return done(NULL);
}

FUNCTION(accumulate) {
    sg_flat flat;
    float factor;
    if (!PyArg_ParseTuple(args, "O&f", as_flat, &flat, &factor)) return NULL;
    WITHOUT_GIL(sg_accumulate(&flat, factor));
    return done(NULL);
}

FUNCTION(release) {
    sg_flat flat;
    float scale;
    if (!PyArg_ParseTuple(args, "O&f", as_flat, &flat, &scale)) return NULL;
    WITHOUT_GIL(sg_release(&flat, scale));
    return done(NULL);
}

// Selection.

// Each search's count is the room in its results, and becomes their length.
static bool run_selection(const sg_flat *flat, const sg_selection *selection) {
    int64_t rooms[SG_MOST_SEARCHES] = {0}, words;
    for (int64_t i = 0; i < selection->search_count; i++) rooms[i] = selection->searches[i].count;
    sg_error error = sg_select_sizes(flat->length, selection, &words);
    for (int64_t i = 0; !error && i < selection->search_count; i++) {
        if (selection->searches[i].count > rooms[i]) error = WRONG_LENGTH;
        prefer_huge_pages(selection->searches[i].positions, 8 * rooms[i]);
    }
    if (error) return fail(error);
    void *scratch = new_scratch(words);
    if (!scratch) return PyErr_NoMemory();
    WITHOUT_GIL(sg_select(flat, selection, scratch));
    PyMem_Free(scratch);
    return true;
}

FUNCTION(count_selected) {
    sg_tensor table;
    long long length, owner;
    if (!PyArg_ParseTuple(args, "LO&L", &length, as_table, &table, &owner)) return NULL;
    sg_search search = {.segments = table.data};
    int64_t words;
    sg_error error =
        sg_select_sizes(length, &(sg_selection){&search, 1, table.length, owner, false, 0}, &words);
    return error ? fail(error) : PyLong_FromLongLong(search.count);
}

FUNCTION(select) {
    sg_flat flat;
    sg_tensor table, positions;
    long long owner;
    int accumulate;
    float factor;
    if (!PyArg_ParseTuple(args, "O&O&LpfO&", as_flat, &flat, as_table, &table, &owner, &accumulate,
                          &factor, as_int64, &positions)) {
        return NULL;
    }
    sg_search search = {table.data, NULL, positions.data, NULL, positions.length};
    sg_selection selection = {&search, 1, table.length, owner, accumulate, factor};
    return run_selection(&flat, &selection) ? done(NULL) : NULL;
}

typedef struct {
    sg_search search;
    sg_mask mask;
    int64_t segment_count;
} masked_search;

static int as_masked_search(PyObject *from, void *to) {
    masked_search *own = to;
    sg_tensor table, bits, positions, values;
    long long period;
    if (!PyArg_ParseTuple(from, "O&O&LO&O&", as_table, &table, as_bytes, &bits, &period, as_int64,
                          &positions, as_float32, &values)) {
        return 0;
    }
    own->mask = (sg_mask){bits.data, period};
    own->search = (sg_search){table.data, &own->mask, positions.data, values.data, values.length};
    own->segment_count = table.length;
    bool fits = period > 0 && period <= 8 * bits.length - SG_MASK_OVERRUN &&
                values.length == positions.length;
    if (!fits) fail(WRONG_LENGTH);
    return fits;
}

FUNCTION(select_among) {
    sg_flat flat;
    masked_search first, second = {.segment_count = -1};
    int accumulate;
    float factor;
    if (!PyArg_ParseTuple(args, "O&pfO&|O&", as_flat, &flat, &accumulate, &factor, as_masked_search,
                          &first, as_masked_search, &second)) {
        return NULL;
    }
    bool has_two = second.segment_count >= 0;
    if (has_two && second.segment_count != first.segment_count) return fail(WRONG_LENGTH);
    sg_search searches[] = {first.search, second.search};
    sg_selection selection = {searches, 1 + has_two, first.segment_count, 0, accumulate, factor};
    if (!run_selection(&flat, &selection)) return NULL;
    return Py_BuildValue("LL", (long long)searches[0].count, (long long)searches[1].count);
}

FUNCTION(topk) {
    flat_or_vector source;
    sg_tensor positions;
    if (!PyArg_ParseTuple(args, "O&O&", as_flat_or_vector, &source, as_int64, &positions)) {
        return NULL;
    }
    sg_segment whole = {0, source.flat.length, positions.length, 0};
    sg_search search = {&whole, NULL, positions.data, NULL, positions.length};
    return run_selection(&source.flat, &(sg_selection){&search, 1, 1, 0, false, 0}) ? done(NULL)
                                                                                    : NULL;
}

FUNCTION(count_reaching) {
    flat_or_vector source;
    sg_tensor thresholds, counts;
    if (!PyArg_ParseTuple(args, "O&O&O&", as_flat_or_vector, &source, as_float32, &thresholds,
                          as_int64, &counts)) {
        return NULL;
    }
    if (counts.length != thresholds.length) return fail(WRONG_LENGTH);
    WITHOUT_GIL(sg_count_reaching(&source.flat, thresholds.data, counts.length, counts.data));
    return done(NULL);
}

// Gather and scatter.

static PyObject *move(PyObject *args, sg_move what) {
    sg_flat flat;
    sg_tensor positions, values;
    float scale = 1;
    if (!PyArg_ParseTuple(args, "O&O&O&|f", as_flat, &flat, as_int64, &positions, as_floats,
                          &values, &scale)) {
        return NULL;
    }
    if (values.length != positions.length) return fail("expected one value for each position");
    sg_sparse list = {positions.data, values.data, values.dtype, positions.length};
    sg_error error;
    WITHOUT_GIL(error = sg_move_values(&flat, &list, what, scale));
    return done(error);
}

FUNCTION(read) { return move(args, SG_READ); }
FUNCTION(take) { return move(args, SG_TAKE); }
FUNCTION(write) { return move(args, SG_WRITE); }
FUNCTION(add) { return move(args, SG_ADD); }
FUNCTION(add_and_read) { return move(args, SG_ADD_AND_READ); }
FUNCTION(deliver) { return move(args, SG_DELIVER); }

FUNCTION(catch_up) {
    sg_tensor positions, rows, table, peaks;
    sg_flat weights, momenta, variances = {0};
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&|O&", as_int64, &positions, as_int32, &rows,
                          as_float32, &table, as_float32, &peaks, as_flat, &weights, as_flat,
                          &momenta, as_flat, &variances)) {
        return NULL;
    }
    const int64_t columns = sizeof(sg_coefficients) / sizeof(float);
    if (rows.length != positions.length || table.length % columns ||
        peaks.length != weights.piece_count) {
        return fail(WRONG_LENGTH);
    }
    sg_delayed delayed = {.weights = &weights,
                          .momenta = &momenta,
                          .variances = variances.pieces ? &variances : NULL,
                          .peaks = peaks.data,
                          .positions = positions.data,
                          .rows = rows.data,
                          .count = rows.length,
                          .table = table.data,
                          .table_rows = table.length / columns};
    sg_error error;
    WITHOUT_GIL(error = sg_catch_up(&delayed));
    return done(error);
}

// Merging.

FUNCTION(merge) {
    sg_tensor positions[3], values[3] = {{0}};  // two terms, then their sum
    int replace = false;
    if (!PyArg_ParseTuple(args, "O&O&O&|(O&O&O&)p", as_int64, &positions[0], as_int64,
                          &positions[1], as_int64, &positions[2], as_floats, &values[0], as_floats,
                          &values[1], as_float32, &values[2], &replace)) {
        return NULL;
    }
    sg_sparse lists[3];
    for (int i = 0; i < 3; i++) {
        if (values[i].data && values[i].length != positions[i].length) return fail(WRONG_LENGTH);
        lists[i] =
            (sg_sparse){positions[i].data, values[i].data, values[i].dtype, positions[i].length};
    }
    if (lists[2].count < lists[0].count + lists[1].count) return fail(WRONG_LENGTH);
    int64_t count;
    WITHOUT_GIL(count = sg_merge(&lists[0], &lists[1], replace, &lists[2]));
    return PyLong_FromLongLong(count);
}

static bool has_rows(const sg_tensor *matrix, int64_t rows, int64_t columns) {
    return rows > 0 && matrix->length % rows == 0 && matrix->length / rows == columns;
}

FUNCTION(average) {
    sg_tensor values, mean, owed;
    long long rows;
    if (!PyArg_ParseTuple(args, "O&LO&O&", as_floats, &values, &rows, as_floats, &mean, as_float32,
                          &owed)) {
        return NULL;
    }
    if (mean.dtype != values.dtype) return fail("the mean must have the values' dtype");
    if (!has_rows(&values, rows, mean.length) || owed.length != mean.length) {
        return fail(WRONG_LENGTH);
    }
    WITHOUT_GIL(sg_average(values.data, values.dtype, rows, mean.length, mean.data, owed.data));
    return done(NULL);
}

// Norms.

FUNCTION(norms) {
    sg_tensor moments, norms;
    double factor, limit;
    if (!PyArg_ParseTuple(args, "O&ddO&", as_float64, &moments, &factor, &limit, as_float32,
                          &norms)) {
        return NULL;
    }
    if (!has_rows(&moments, 3, norms.length)) return fail(WRONG_LENGTH);
    sg_norms(moments.data, norms.length, factor, limit, norms.data);
    return done(NULL);
}

FUNCTION(pool_norms) {
    sg_tensor norms, pooled;
    long long rows;
    double divisor;
    if (!PyArg_ParseTuple(args, "O&LdO&", as_float32, &norms, &rows, &divisor, as_float32,
                          &pooled)) {
        return NULL;
    }
    if (!has_rows(&norms, rows, pooled.length)) return fail(WRONG_LENGTH);
    WITHOUT_GIL(sg_pool_norms(norms.data, rows, pooled.length, divisor, pooled.data));
    return done(NULL);
}

// The codec. `sizes` has a word for each rank.

FUNCTION(coded_sizes) {
    sg_tensor table, sizes, counts = {0};
    if (!PyArg_ParseTuple(args, "O&O&|O&", as_table, &table, as_int64, &sizes, as_int64, &counts)) {
        return NULL;
    }
    if (counts.data && counts.length != sizes.length) return fail(WRONG_LENGTH);
    sg_plan plan = {table.data, table.length, sizes.length};
    int64_t count;
    sg_error error = sg_coded_sizes(&plan, sizes.data, &count);
    if (error) return fail(error);
    if (counts.data) sg_count_by_owner(&plan, counts.data);
    return PyLong_FromLongLong(count);
}

FUNCTION(encode) {
    sg_tensor table, positions, message;
    long long owner;
    if (!PyArg_ParseTuple(args, "O&LO&O&", as_table, &table, &owner, as_int64, &positions, as_bytes,
                          &message)) {
        return NULL;
    }
    sg_error error;
    WITHOUT_GIL(error = sg_encode(table.data, table.length, owner, positions.data, positions.length,
                                  message.data, message.length));
    return done(error);
}

FUNCTION(decode) {
    sg_tensor table, sizes, messages, positions;
    if (!PyArg_ParseTuple(args, "O&O&O&O&", as_table, &table, as_int64, &sizes, as_bytes, &messages,
                          as_int64, &positions)) {
        return NULL;
    }
    sg_plan plan = {table.data, table.length, sizes.length};
    sg_error error;
    WITHOUT_GIL(error = sg_decode(&plan, messages.data, messages.length, positions.data,
                                  positions.length, sizes.data));
    return done(error);
}

// Shares and parcels.

static bool is_rank(long long owner, long long ranks) {
    return owner >= 0 && owner < ranks && ranks <= SG_MOST_RANKS;
}

FUNCTION(mark_share) {
    sg_tensor bits;
    long long owner, ranks;
    if (!PyArg_ParseTuple(args, "LLO&", &owner, &ranks, as_bytes, &bits)) return NULL;
    if (!is_rank(owner, ranks)) return fail("an owner is no rank");
    sg_mark_share(owner, ranks, bits.data, bits.length);
    return done(NULL);
}

FUNCTION(count_share) {
    sg_tensor edges, owned;
    long long owner, ranks;
    if (!PyArg_ParseTuple(args, "LLO&O&", &owner, &ranks, as_int64, &edges, as_int64, &owned)) {
        return NULL;
    }
    if (!is_rank(owner, ranks)) return fail("an owner is no rank");
    if (owned.length != edges.length) return fail(WRONG_LENGTH);
    sg_count_share(owner, ranks, edges.data, edges.length, owned.data);
    return done(NULL);
}

typedef struct {
    sg_batch batch;
    int64_t size;  // of a parcel
} checked_batch;

static int as_batch(PyObject *from, void *to) {
    checked_batch *own = to;
    sg_tensor owners;
    long long entries, capacity, bits, ranks;
    if (!PyArg_ParseTuple(from, "LLLLO&", &entries, &capacity, &bits, &ranks, as_int64, &owners)) {
        return 0;
    }
    own->batch = (sg_batch){entries, capacity, bits, ranks, owners.data, owners.length};
    sg_error error = sg_parcel_size(&own->batch, &own->size);
    if (error) fail(error);
    return !error;
}

FUNCTION(parcel_size) {
    checked_batch own;
    return PyArg_ParseTuple(args, "O&", as_batch, &own) ? PyLong_FromLongLong(own.size) : NULL;
}

FUNCTION(pack) {
    checked_batch own;
    sg_tensor positions, values, parcels;
    if (!PyArg_ParseTuple(args, "O&O&O&O&", as_batch, &own, as_int64, &positions, as_float32,
                          &values, as_bytes, &parcels)) {
        return NULL;
    }
    if (values.length != positions.length || parcels.length != own.batch.parcels * own.size) {
        return fail(WRONG_LENGTH);
    }
    sg_sparse list = {positions.data, values.data, SG_FLOAT32, positions.length};
    void *scratch = new_scratch(sg_pack_words(&own.batch, list.count));
    if (!scratch) return PyErr_NoMemory();
    sg_error error;
    WITHOUT_GIL(error = sg_pack(&own.batch, &list, parcels.data, scratch));
    PyMem_Free(scratch);
    return done(error);
}

FUNCTION(unpack) {
    checked_batch own;
    sg_tensor parcels, positions, values;
    if (!PyArg_ParseTuple(args, "O&O&O&O&", as_batch, &own, as_bytes, &parcels, as_int64,
                          &positions, as_float32, &values)) {
        return NULL;
    }
    if (parcels.length != own.batch.parcels * own.size) {
        return fail("damaged message: it has the wrong length");
    }
    if (positions.length != own.batch.parcels * own.batch.capacity ||
        values.length != positions.length) {
        return fail(WRONG_LENGTH);
    }
    sg_sparse sum = {positions.data, values.data, SG_FLOAT32, 0};
    void *scratch = new_scratch(sg_unpack_words(&own.batch));
    if (!scratch) return PyErr_NoMemory();
    sg_error error;
    WITHOUT_GIL(error = sg_unpack(&own.batch, parcels.data, &sum, scratch));
    PyMem_Free(scratch);
    return error ? fail(error) : PyLong_FromLongLong(sum.count);
}

// Partitioning.

FUNCTION(apportion) {
    sg_tensor edges, weights, rooms, table;
    long long total;
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "O&O&O&LKO&", as_int64, &edges, as_float64, &weights, as_int64,
                          &rooms, &total, &seed, as_table, &table)) {
        return NULL;
    }
    if (edges.length != table.length + 1 || weights.length != table.length ||
        rooms.length != table.length) {
        return fail(WRONG_LENGTH);
    }
    void *scratch = new_scratch(SG_APPORTION_WORDS * table.length);
    if (!scratch) return PyErr_NoMemory();
    sg_error error = sg_apportion(edges.data, table.length, weights.data, rooms.data, total, seed,
                                  table.data, scratch);
    PyMem_Free(scratch);
    return done(error);
}

// With no room for the plan, it only gives the sizes that it needs.
FUNCTION(plan_deft) {
    sg_tensor sizes, norms, owners, table = {0}, scratch = {0};
    long long k;
    if (!PyArg_ParseTuple(args, "O&O&O&L|O&O&", as_int64, &sizes, as_float32, &norms, as_int64,
                          &owners, &k, as_table, &table, as_int64, &scratch)) {
        return NULL;
    }
    if (norms.length != sizes.length) return fail("expected one norm for each layer");
    sg_deft_input input = {sizes.data, norms.data, sizes.length, owners.data, owners.length, k};
    int64_t count, words;
    sg_error error = sg_deft_sizes(&input, &count, &words);
    if (error) return fail(error);
    if (table.data) {
        if (table.length < count || scratch.length < words) return fail(WRONG_LENGTH);
        WITHOUT_GIL(count = sg_plan_deft(&input, table.data, scratch.data));
    }
    return Py_BuildValue("LL", (long long)count, (long long)words);
}

FUNCTION(balance_blocks) {
    sg_tensor loads, edges;
    if (!PyArg_ParseTuple(args, "O&O&", as_int64, &loads, as_int64, &edges)) return NULL;
    return done(sg_balance_blocks(loads.data, loads.length, edges.length - 1, edges.data));
}

#define ENTRY(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    ENTRY(isa),
    ENTRY(supported_isa),
    ENTRY(use_isa),
    ENTRY(use_pool),
    ENTRY(threads),
    ENTRY(prefer_huge_pages),
    ENTRY(bind),
    ENTRY(measure),
    ENTRY(accumulate),
    ENTRY(release),
    ENTRY(count_selected),
    ENTRY(select),
    ENTRY(select_among),
    ENTRY(topk),
    ENTRY(count_reaching),
    ENTRY(read),
    ENTRY(take),
    ENTRY(write),
    ENTRY(add),
    ENTRY(add_and_read),
    ENTRY(deliver),
    ENTRY(catch_up),
    ENTRY(merge),
    ENTRY(average),
    ENTRY(norms),
    ENTRY(pool_norms),
    ENTRY(coded_sizes),
    ENTRY(encode),
    ENTRY(decode),
    ENTRY(mark_share),
    ENTRY(count_share),
    ENTRY(parcel_size),
    ENTRY(pack),
    ENTRY(unpack),
    ENTRY(apportion),
    ENTRY(plan_deft),
    ENTRY(balance_blocks),
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "sparsegrad._core", .m_size = -1,
                                 .m_methods = functions};

#define CONSTANT(name) {#name, SG_##name}

static const struct {
    const char *name;
    long value;
} constants[] = {
    CONSTANT(PEAK_SAMPLES),
    CONSTANT(PEAK_STRIDE),
    CONSTANT(LEAST_NORM),
    CONSTANT(TURNS),
    CONSTANT(MASK_OVERRUN),
    CONSTANT(READ),
    CONSTANT(TAKE),
    CONSTANT(WRITE),
    CONSTANT(ADD),
    CONSTANT(ADD_AND_READ),
    CONSTANT(DELIVER),
    CONSTANT(CUDA_THREADS),
    CONSTANT(CUDA_TILE),
    CONSTANT(CUDA_DIGIT_BITS),
    CONSTANT(CUDA_SEARCH_WORDS),
    CONSTANT(CUDA_DAMAGED_MESSAGE),
    CONSTANT(CUDA_BAD_POSITIONS),
};

// NOLINTNEXTLINE(misc-use-internal-linkage): Python looks it up by name
PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof constants / sizeof *constants; i++) {
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value))
            Py_CLEAR(module);
    }
    return module;
}
