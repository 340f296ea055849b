/* Block layouts on the host. */
#pragma once

#include "core/layout_view.h"
#include "thinmat.h"

/* That the block size, capacity and shape are within the limits. */
thin_status check_layout_sizes(const thin_layout *layout);

/* Places the arrays of such a layout in its data. Gives the bytes that they take. */
size_t view_layout(const thin_layout *layout, layout_view *view);

/* That a caller's descriptor is whole. `bytes` receives its memory, for check_apart. */
thin_status check_layout(const thin_layout *layout, layout_view *view, thin_tensor *bytes);

/* That a batch size and a number of heads suit the layout. */
thin_status check_planes(const layout_view *layout, int64_t batch, int64_t heads);
