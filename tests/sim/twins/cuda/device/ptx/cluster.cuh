#pragma once

#include "sim.h"

inline void sync_cluster_shared() { sim::sync_cluster(); }
