/* Results: a table as they come, and CSV and JSON at the end. */
#pragma once

#include "bench.h"

typedef struct report report;

/* The paths may be null, or "-" for standard output, which sends the table to standard error. They are tried
 * now, so that a bad one does not lose a long run. Close the report even if this fails. */
thin_status report_open(bench *run, const char *csv_path, const char *json_path);
void report_close(bench *run);

void report_header(bench *run, const char *why_no_dense);
void report_progress(const bench *run, const case_list *list, size_t index);
void report_row(bench *run, const measurement *result);
size_t report_wrong_count(const bench *run);

/* Prints each suite's summary and writes the files, each whole or not at all. */
thin_status report_finish(bench *run);

/* Prints the settings, the columns and the cases as JSON. */
void report_listing(const bench *run, const case_list *list);
