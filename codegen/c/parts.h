/* For a kernel that is made of several functions. Its source compiles as it is. If it defines TIR_PARTS, it can also be
 * compiled as j objects at once, with -DTIR_JOBS=j and -DTIR_PART=k for each k under j. */
#pragma once

#ifdef TIR_JOBS
#define TIR_HAS_PART(number) ((number) % TIR_JOBS == TIR_PART)
#define TIR_GROUP __attribute__((noinline, visibility("hidden")))
#else
#define TIR_HAS_PART(number) 1
#define TIR_GROUP static __attribute__((noinline))
#endif
