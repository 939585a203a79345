#include "parcel.h"

#include "codec.h"
#include "merge.h"
#include "quantize.h"
#include "shares.h"

static const char damaged[] = "damaged message: its entries do not fit the model";

// It is longer than its quota, so that its code can tell how many rows it has.
static sg_segment rows_of(const sg_batch *batch) {
    int64_t rows = (batch->entries + batch->ranks - 1) / batch->ranks;
    return (sg_segment){0, sg_max(rows, batch->capacity + 1), batch->capacity, 0};
}

static sg_code code_of(const sg_batch *batch) {
    return sg_code_of(rows_of(batch).length, batch->capacity);
}

static int64_t code_size(const sg_batch *batch) {
    return code_of(batch).low_bytes + code_of(batch).high_bytes;
}

static int64_t size_of(const sg_batch *batch) {
    return code_size(batch) + sg_values_size(batch->capacity, batch->bits) + 1;
}

sg_error sg_parcel_size(const sg_batch *batch, int64_t *size) {
    if (batch->entries > SG_MAX_LENGTH) return "there are too many entries";
    if (batch->capacity < 1 || batch->capacity > batch->entries) {
        return "a parcel's capacity must be within the number of entries";
    }
    if (!sg_can_quantize(batch->bits)) return "a value must have 2 to 8 bits, or 16, or 32";
    if (batch->ranks < 1 || batch->ranks > SG_MOST_RANKS) return "the ranks are out of range";
    if (batch->parcels > SG_MAX_LENGTH / batch->capacity) return "there are too many parcels";
    for (int64_t i = 0; i < batch->parcels; i++) {
        if (batch->owners[i] < 0 || batch->owners[i] >= batch->ranks) return "an owner is no rank";
    }
    *size = size_of(batch);
    return NULL;
}

// Packing.

// `scratch` has a word for each entry.
static void pack_one(const sg_batch *batch, const sg_sparse *list, uint8_t *parcel,
                     int64_t *scratch) {
    const double inverse = 1.0 / (double)batch->ranks;
    for (int64_t i = 0; i < list->count; i++) scratch[i] = sg_row_of(list->positions[i], inverse);
    sg_encode_run(code_of(batch), 0, scratch, list->count, parcel);
    sg_quantize(list->values, list->count, batch->bits, parcel + code_size(batch));
}

// Lists the entries' indices by owner in `order`. Owner i's end at stops[i].
static void sort_by_owner(int64_t ranks, const sg_sparse *list, int64_t *owners, int64_t *stops,
                          int64_t *order) {
    const double inverse = 1.0 / (double)ranks;
    memset(stops, 0, (size_t)ranks * sizeof *stops);
    for (int64_t i = 0; i < list->count; i++) {
        int64_t position = list->positions[i];
        stops[owners[i] = sg_owner_of(position, sg_row_of(position, inverse), ranks)]++;
    }
    for (int64_t owner = 0, start = 0; owner < ranks; owner++) {
        start += stops[owner];
        stops[owner] = start - stops[owner];
    }
    for (int64_t i = 0; i < list->count; i++) order[stops[owners[i]]++] = i;
}

// Where it starts depends on the values, so that no entry is left out in every step.
static int64_t thin_out(int64_t *order, int64_t count, int64_t most, const float *values) {
    if (count <= most) return count;
    uint64_t hash = 0;
    for (int64_t i = 0; i < count; i++) hash += sg_bits(values[order[i]]);
    int64_t credit = (int64_t)((hash * 0x9E3779B97F4A7C15U >> 16) % (uint64_t)count);
    for (int64_t i = 0, kept = 0; i < count; i++) {
        order[kept] = order[i];
        credit += most;
        kept += credit >= count;
        credit -= credit >= count ? count : 0;
    }
    return most;
}

int64_t sg_pack_words(const sg_batch *batch, int64_t count) {
    return batch->ranks + 2 * count + 3 * batch->capacity;
}

sg_error sg_pack(const sg_batch *batch, const sg_sparse *list, uint8_t *parcels, void *scratch) {
    sg_error error = sg_check_positions(list->positions, list->count, 0, batch->entries);
    if (error) return error;
    const int64_t capacity = batch->capacity, size = size_of(batch);
    memset(parcels, 0, (size_t)(batch->parcels * size));
    if (batch->parcels == 1 && list->count <= capacity) {
        pack_one(batch, list, parcels, scratch);
        return NULL;
    }
    int64_t *spare = scratch, *positions = spare + capacity, *stops = positions + 2 * capacity;
    int64_t *order = stops + batch->ranks;
    float *all_values = list->values, *values = (float *)(positions + capacity);
    sort_by_owner(batch->ranks, list, order + list->count, stops, order);
    for (int64_t parcel = 0; parcel < batch->parcels; parcel++) {
        int64_t owner = batch->owners[parcel], first = owner ? stops[owner - 1] : 0;
        int64_t *chosen = order + first,
                count = thin_out(chosen, stops[owner] - first, capacity, all_values);
        for (int64_t i = 0; i < count; i++) {
            positions[i] = list->positions[chosen[i]];
            values[i] = all_values[chosen[i]];
        }
        sg_sparse own = {positions, values, SG_FLOAT32, count};
        pack_one(batch, &own, parcels + parcel * size, spare);
        for (int64_t i = 0; i < count; i++) all_values[chosen[i]] = values[i];
    }
    return NULL;
}

// Unpacking.

static bool unpack_one(const sg_batch *batch, int64_t owner, const uint8_t *parcel,
                       sg_sparse *list) {
    int64_t *positions = list->positions, ranks = batch->ranks;
    int64_t count = list->count = sg_decode_run(rows_of(batch), parcel, positions);
    for (int64_t i = 0; i < count; i++)
        positions[i] = sg_position_in_row(positions[i], owner, ranks);
    if (count < 0 || (count && positions[count - 1] >= batch->entries)) return false;
    return sg_dequantize(list->values, count, batch->bits, parcel + code_size(batch));
}

static int64_t words_of_a_list(const sg_batch *batch) {
    return batch->capacity + (batch->capacity + 1) / 2;
}

int64_t sg_unpack_words(const sg_batch *batch) {
    if (batch->parcels == 1) return 0;
    return SG_SUM_WORDS +
           batch->parcels * (words_of_a_list(batch) + (int64_t)sizeof(sg_sparse) / 8);
}

sg_error sg_unpack(const sg_batch *batch, const uint8_t *parcels, sg_sparse *sum, void *scratch) {
    if (batch->parcels == 1)
        return unpack_one(batch, batch->owners[0], parcels, sum) ? NULL : damaged;
    sg_sparse *lists = (sg_sparse *)((int64_t *)scratch + SG_SUM_WORDS);
    int64_t *room = (int64_t *)(lists + batch->parcels), size = size_of(batch);
    for (int64_t i = 0; i < batch->parcels; i++, room += words_of_a_list(batch)) {
        lists[i] = (sg_sparse){room, room + batch->capacity, SG_FLOAT32, 0};
        if (!unpack_one(batch, batch->owners[i], parcels + i * size, &lists[i])) return damaged;
    }
    if (batch->parcels == 2) {
        sum->count = sg_merge(&lists[0], &lists[1], false, sum);
    } else {
        sg_sum_lists(lists, batch->parcels, sum, scratch);
    }
    return NULL;
}
