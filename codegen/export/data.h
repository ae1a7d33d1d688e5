/* The assembler reads the constants, TIR_DATA_BYTES of them, from a file that lies beside this one.
 * They follow a line that marks the file as an export. If __FILE__ is not this file's path, as under
 * -ffile-prefix-map, define TIR_DATA_FILE as the data's path, in quotes. */
#ifndef TIR_DATA_FILE
#define TIR_DATA_FILE __FILE__ ".bin"
#endif

#define TIR_QUOTED(macro) TIR_QUOTED_(macro)
#define TIR_QUOTED_(text) #text
#ifdef __APPLE__
#define TIR_DATA_SECTION "__TEXT,__const"
#define TIR_DATA_LABEL "_" TIR_QUOTED(TIR_DATA)
#else
#define TIR_DATA_SECTION ".rodata"
#define TIR_DATA_LABEL TIR_QUOTED(TIR_DATA)
#endif

#ifndef __CUDA_ARCH__
__asm__(".pushsection " TIR_DATA_SECTION "\n"
        ".balign 64\n"
        ".globl " TIR_DATA_LABEL "\n" TIR_DATA_LABEL ":\n"
        ".incbin \"" TIR_DATA_FILE "\", 64, " TIR_QUOTED(TIR_DATA_BYTES) "\n"
        ".popsection");
#endif

#ifdef __cplusplus
extern "C" const char TIR_DATA[] __attribute__((visibility("hidden")));
#else
extern const char TIR_DATA[] __attribute__((visibility("hidden")));
#endif
