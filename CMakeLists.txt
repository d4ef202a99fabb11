cmake_minimum_required(VERSION 3.18...3.31)
project(daybreak LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(native daybreak_engine/backends/cpu/native)
# The portable sources must come before the other instruction sets'. The linker keeps the first copy
# of each inline function that they share, and that copy must run on any processor.
nanobind_add_module(_native NOMINSIZE
  ${native}/module.cpp ${native}/machine.cpp ${native}/pool.cpp ${native}/isa/portable.cpp)
target_include_directories(_native PRIVATE ${native})
target_link_libraries(_native PRIVATE Threads::Threads)
# Implicit fused multiply-adds could round a row differently in tiles of different heights, which
# would break batch invariance.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_native PRIVATE ${native}/isa/avx2.cpp ${native}/isa/vnni.cpp)
  set_source_files_properties(${native}/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  # GCC 12 warns about its own AVX-512 header.
  set_source_files_properties(${native}/isa/vnni.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512vnni;-mavx512bw;-mavx512vl;-mfma;-mf16c;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(_native PRIVATE ${native}/isa/neon.cpp)
  set_source_files_properties(${native}/isa/neon.cpp PROPERTIES COMPILE_OPTIONS "-march=armv8.2-a+dotprod")
endif()

install(TARGETS _native LIBRARY DESTINATION daybreak_engine/backends/cpu)

# The watchdog is a separate module, because a worker whose model runs in rank processes imports no backend.
nanobind_add_module(_watchdog daybreak_engine/watchdog.cpp)
target_link_libraries(_watchdog PRIVATE Threads::Threads)
install(TARGETS _watchdog LIBRARY DESTINATION daybreak_engine)
