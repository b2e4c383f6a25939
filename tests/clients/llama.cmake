# Only the code that runs for every token is optimized, which shortens the build.
cmake_language(DEFER CALL target_compile_options ggml-cpu PRIVATE -O3)
cmake_language(DEFER CALL target_compile_options ggml-base PRIVATE -O2)
cmake_language(DEFER CALL target_compile_options llama PRIVATE -O1)
