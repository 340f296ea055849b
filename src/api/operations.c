/* Every operation in the library. This is the one file that knows all the families. */
#include "attention/attention.h"
#include "block/block.h"
#include "core/kernel.h"
#include "gather/gather.h"
#include "prune/prune.h"
#include "routing/routing.h"
#include "two_four/inputs.h"
#include "two_four/two_four.h"

static const kernel_table *const operations[] = {
    &two_four_convert_table,      &quantize_table,
    &two_four_linear_table,       &two_four_linear_w8_table,
    &two_four_linear_w8a8_table,  &two_four_linear_w4_table,
    &two_four_grouped_table,      &two_four_grouped_w8_table,
    &two_four_grouped_w8a8_table, &two_four_grouped_w4_table,
    &routing_sort_table,          &routing_combine_table,
    &two_four_inputs_table,       &two_four_prune_and_pack_table,
    &two_four_decay_table,        &gather_products_table,
    &gather_select_table,         &block_layout_table,
    &block_convert_table,         &block_matmul_table,
    &block_softmax_table,         &attention_table,
    &attention_backward_table,    &attention_select_table,
    &attention_fill_table,        &prune_mask_table,
    &prune_sweep_table,           &prune_bitmask_table,
};

const char *thin_kernel_name(const thin_context *context, size_t index, const char **operation) {
  for (size_t at = 0; context && at < COUNT_OF(operations); at++) {
    const kernel *row;
    for (size_t place = 0; (row = kernel_at(operations[at], context, place)); place++) {
      if (index-- > 0) continue;
      if (operation) *operation = operations[at]->name;
      return row->name;
    }
  }
  return NULL;
}
