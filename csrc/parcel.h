// Parcels: messages of a fixed size, with up to `capacity` entries of one rank's share. A parcel
// has the code of their rows, their values, and a last byte for the sender's own use. Its receiver
// needs to know only the format and the owner, so each sender is free to choose how many entries it
// sends of each layer.
#ifndef SG_PARCEL_H
#define SG_PARCEL_H

#include "scatter.h"

typedef struct {
    int64_t entries;   // in the model
    int64_t capacity;  // of a parcel
    int64_t bits;      // of a value
    int64_t ranks;
    const int64_t *owners;  // of each parcel in a batch
    int64_t parcels;
} sg_batch;

// Checks a batch, and gives the bytes of one parcel.
sg_error sg_parcel_size(const sg_batch *batch, int64_t *size);

// The scratch words for packing `count` entries into a checked batch.
int64_t sg_pack_words(const sg_batch *batch, int64_t count);

// Puts each of a float32 list's entries into its owner's parcel. The owners must differ, and be
// those of all entries. Where a parcel would overflow, entries are left out at even intervals. Each
// value becomes what was not sent of it.
sg_error sg_pack(const sg_batch *batch, const sg_sparse *list, uint8_t *parcels, void *scratch);

// The scratch words for unpacking a checked batch.
int64_t sg_unpack_words(const sg_batch *batch);

// The sum of the parcels' entries, in a float32 list that has room for all and gets their count.
// Any bytes are safe: they give finite values at positions that ascend inside the model, or an
// error.
sg_error sg_unpack(const sg_batch *batch, const uint8_t *parcels, sg_sparse *sum, void *scratch);

#endif
