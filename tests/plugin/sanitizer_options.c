/* The plugin leaves its memory for exit to free. A finding must not look like a CNI error's exit status. */

const char *__asan_default_options(void)
{
    return "detect_leaks=0:exitcode=99";
}

const char *__ubsan_default_options(void)
{
    return "exitcode=99";
}
