#include "tensor.h"

// DLPack's DLTensor. Its layout and codes are a stable ABI, so we need no header of PyTorch's.
typedef struct {
    void *data;
    int32_t device_type, device_index;
    int32_t dimensions;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    const int64_t *shape, *strides;  // strides count elements; NULL means contiguous
    uint64_t byte_offset;
} dl_tensor;

enum { DL_CPU = 1 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4 };

static bool has_type(const dl_tensor *tensor, int code, int bits) {
    return tensor->type_code == code && tensor->type_bits == bits && tensor->type_lanes == 1;
}

static sg_error check_type(const dl_tensor *tensor, sg_kind kind, sg_dtype *dtype) {
    bool single = has_type(tensor, DL_FLOAT, 32), brain = has_type(tensor, DL_BFLOAT, 16);
    bool half = has_type(tensor, DL_FLOAT, 16);
    *dtype = brain ? SG_BFLOAT16 : half ? SG_FLOAT16 : SG_FLOAT32;
    switch (kind) {
        case SG_ANY_FLOAT:
            return single || brain || half ? NULL : "expected float32, bfloat16 or float16";
        case SG_ONLY_FLOAT32: return single ? NULL : "expected float32";
        case SG_ONLY_FLOAT64: return has_type(tensor, DL_FLOAT, 64) ? NULL : "expected float64";
        case SG_ONLY_INT32: return has_type(tensor, DL_INT, 32) ? NULL : "expected int32";
        case SG_ONLY_INT64: return has_type(tensor, DL_INT, 64) ? NULL : "expected int64";
        default: return has_type(tensor, DL_UINT, 8) ? NULL : "expected uint8";
    }
}

sg_error sg_view(const void *dlpack, sg_kind kind, sg_tensor *view) {
    static int64_t nothing;  // an empty tensor's data may be NULL, which C forbids even to offset
    const dl_tensor *tensor = dlpack;
    if (tensor->device_type != DL_CPU) return "expected a tensor on the CPU";
    sg_error error = check_type(tensor, kind, &view->dtype);
    if (error) return error;

    bool contiguous = true;
    view->length = 1;
    for (int32_t i = tensor->dimensions; i-- > 0;) {
        contiguous &=
            !tensor->strides || tensor->shape[i] < 2 || tensor->strides[i] == view->length;
        // Unsigned, because the other extents of an empty tensor can overflow before its zero.
        view->length = (int64_t)((uint64_t)view->length * (uint64_t)tensor->shape[i]);
    }
    if (view->length == 0) {
        view->data = &nothing;
        return NULL;
    }
    if (!contiguous) return "expected a contiguous tensor";
    if (!tensor->data) return "expected a tensor that has memory";
    view->data = (char *)tensor->data + tensor->byte_offset;
    return (uintptr_t)view->data % (tensor->type_bits / 8) ? "expected aligned elements" : NULL;
}

static bool lies_inside(int64_t offset, int64_t length, const sg_tensor *tensor) {
    return offset >= 0 && length >= 0 && length <= tensor->length - offset;
}

sg_error sg_add_piece(sg_flat *flat, sg_piece *pieces, const sg_place *place,
                      const sg_tensor *residual, const sg_tensor *bucket) {
    if (!lies_inside(place->residual_offset, place->length, residual) ||
        !lies_inside(place->bucket_offset, place->length, bucket)) {
        return "a piece lies outside its buffer";
    }
    pieces[flat->piece_count++] =
        (sg_piece){flat->length, place->length, (float *)residual->data + place->residual_offset,
                   sg_at(bucket->data, bucket->dtype, place->bucket_offset), bucket->dtype};
    flat->length += place->length;
    return NULL;
}
