// Shares tasks among the threads of this process.
#pragma once

#include "kernels.h"

typedef void Task(const void *job, int index, char *scratch);

// Returns once `task` has run for every index below `count`. Each thread has its own part of the step's scratch.
void run_tasks(const Step *step, Task *task, const void *job, int count);
