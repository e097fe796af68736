#pragma once
#include <cstdlib>
#define TUNE(name, value) (getenv("T_" name) ? atoi(getenv("T_" name)) : (value))
#define TUNE_SEGMENTS segments.count = TUNE("SEGMENTS", segments.count);
