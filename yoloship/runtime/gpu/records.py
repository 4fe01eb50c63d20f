"""The layouts of the small tables that the host and the kernels share."""

# One call's thresholds: two float32 words, three int32 words, then a float32 score for each class.
FLOOR, IOU, MAX_CANDIDATES, MAX_DETECTIONS, AGNOSTIC, CLASS_FLOORS = range(6)

# One image's int32 status.
CANDIDATES, NON_FINITE, KEPT, EXAMINED = range(STATUS_WORDS := 4)

# A slab is the cells of one anchor of one level, or all rows of the `decoded` layout.
# Its int64 record, with offsets and strides in elements:
OFFSET, IMAGE_STRIDE, CELL_STRIDE, FIELD_STRIDE, FIRST_CELL, CELLS, COLUMNS, RULE = range(
    SLAB_INTEGERS := 8
)
SQUARED_RULE, EXP_RULE, DECODED_RULE = range(3)
# Its float32 record:
STRIDE, SCALE_XY, ANCHOR_WIDTH, ANCHOR_HEIGHT = range(SLAB_FLOATS := 4)

# A candidate is one int64 key. Its high word is the float32 score, whose bits order like its
# value; its low word is LAST_INDEX - (cell * classes + class). So the larger key is the better
# candidate, and equal scores go to the lower index.
LAST_INDEX = 2**31 - 1
