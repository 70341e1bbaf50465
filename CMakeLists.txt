cmake_minimum_required(VERSION 3.20)
project(nextok LANGUAGES CXX)

option(NEXTOK_CHECKS "Build the C++ checks instead of the Python module" OFF)
option(NEXTOK_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include_directories(native)

if(MSVC)
  set(avx2_flags /arch:AVX2)
else()
  set(avx2_flags -mavx2 -mfma -mf16c)
  # A compiler that fuses a*b+c in one tile size and not in another would let a row's result
  # depend on its batch.
  add_compile_options(-ffp-contract=off -Wall -Wextra)
endif()
if(NEXTOK_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=address,undefined)
  add_compile_definitions(NEXTOK_SANITIZE)
endif()

find_package(Threads REQUIRED)
add_library(engine STATIC
  native/dispatch.cpp native/forward.cpp native/kv_cache.cpp native/loader.cpp native/matrix.cpp native/memory.cpp
  native/lm_head.cpp native/recurrent.cpp native/selection.cpp
  native/thread_pool.cpp native/transformer.cpp native/workspace.cpp)
target_link_libraries(engine PUBLIC Threads::Threads)

# The one set of kernels is compiled once for each instruction set, and chosen at run time.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT native/kernels/table.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE NEXTOK_ISA=${isa} NEXTOK_SIMD="simd/${isa}.h")
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_sources(engine PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
  string(TOUPPER ${isa} upper)
  target_compile_definitions(engine PRIVATE NEXTOK_HAS_${upper})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernels(avx2 ${avx2_flags})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  add_kernels(neon)
endif()

if(NEXTOK_CHECKS)
  add_executable(checks tests/native/checks.cpp)
  target_link_libraries(checks PRIVATE engine)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE native/bindings.cpp)
  target_link_libraries(_native PRIVATE engine)
  install(TARGETS _native LIBRARY DESTINATION nextok/engines)
  add_subdirectory(native/ngram)
endif()
