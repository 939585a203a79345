// A libFuzzer target for parcels. An input is a format, then either any bytes to unpack, or entries
// to pack and the damage to do to their parcels. Every buffer has its exact size, so that
// AddressSanitizer sees an access one byte too far.
#include "fuzzing.h"
#include "parcel.h"

enum { MOST_PARCELS = 4, MOST_CAPACITY = 1100, MOST_ENTRIES = 300 };

// Returns the number of entries, or -1 if the parcels are refused.
static int64_t check_any_bytes(const sg_batch *batch, const uint8_t *parcels) {
    int64_t room = batch->parcels * batch->capacity;
    int64_t words = sg_unpack_words(batch);
    sg_sparse sum = {allocate(8 * room), allocate(4 * room), SG_FLOAT32, 0};
    void *scratch = allocate(8 * words);
    int64_t count = sg_unpack(batch, parcels, &sum, scratch) ? -1 : sum.count;
    if (count >= 0) {
        CHECK(!sg_check_positions(sum.positions, sum.count, 0, batch->entries));
        for (int64_t i = 0; i < sum.count; i++) CHECK(isfinite(((float *)sum.values)[i]));
        CHECK(count <= room);
    }
    release(scratch, 8 * words);
    release(sum.values, 4 * room);
    release(sum.positions, 8 * room);
    return count;
}

static void pack_some(input *in, const sg_batch *batch, uint8_t *parcels) {
    int64_t entries = batch->entries;
    int64_t count = take_up_to(in, sg_min(entries, MOST_ENTRIES));
    sg_sparse list = {allocate(8 * count), allocate(4 * count), SG_FLOAT32, count};
    for (int64_t i = 0, next = 0; i < count; next = list.positions[i++] + 1) {
        list.positions[i] = next + take_extent(in, entries - next - (count - i));
        float value = sg_from_bits((uint32_t)take(in, 4));
        ((float *)list.values)[i] = isfinite(value) ? value : 1;
    }
    int64_t words = sg_pack_words(batch, count);
    void *scratch = allocate(8 * words);
    CHECK(!sg_pack(batch, &list, parcels, scratch));
    for (int64_t i = 0; i < count; i++) CHECK(isfinite(((float *)list.values)[i]));
    int64_t arrived = check_any_bytes(batch, parcels);
    CHECK(arrived >= sg_min(count, batch->capacity) && arrived <= count);
    release(scratch, 8 * words);
    release(list.values, 4 * count);
    release(list.positions, 8 * count);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length) {
    input in = {data, length};
    int64_t owners[MOST_PARCELS], size;
    sg_batch batch = {.owners = owners};
    batch.entries = take_extent(&in, SG_MAX_LENGTH);
    batch.capacity = take_extent(&in, MOST_CAPACITY);
    batch.bits = (int64_t[]){1, 2, 3, 4, 8, 9, 16, 32}[take_up_to(&in, 7)];
    batch.parcels = 1 + take_up_to(&in, MOST_PARCELS - 1);
    bool is_packed = take(&in, 1) < 160;  // into a parcel for each rank
    batch.ranks = is_packed ? batch.parcels : take_extent(&in, 2000);
    for (int64_t i = 0; i < batch.parcels; i++)
        owners[i] = is_packed ? i : take_up_to(&in, batch.ranks);
    if (sg_parcel_size(&batch, &size)) return 0;

    size *= batch.parcels;
    uint8_t *parcels = allocate(size);
    if (is_packed) {
        input wounds = in;  // read twice, as the entries often use up all of the input
        pack_some(&in, &batch, parcels);
        damage(&wounds, parcels, size);
    } else {
        for (int64_t i = 0; i < size; i++) parcels[i] = (uint8_t)take(&in, 1);
    }
    check_any_bytes(&batch, parcels);
    release(parcels, size);
    return 0;
}
