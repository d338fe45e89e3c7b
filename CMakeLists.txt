cmake_minimum_required(VERSION 3.18)
project(ktray LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Left to itself the compiler fuses multiplies and adds differently in each copy of a loop, and a token's
# result would depend on its place in the batch.
add_library(kernel_options INTERFACE)
target_compile_options(kernel_options INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno)
target_include_directories(kernel_options INTERFACE kernels)

file(GLOB sources CONFIGURE_DEPENDS kernels/cpu/*.cpp kernels/cpu/mailbox/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources})
target_link_libraries(_native PRIVATE kernel_options Threads::Threads)

# The vector kernels are compiled once for each instruction set into a namespace of that name.
# They are linked last and oldest first, since the linker keeps the first copy of a shared inline function.
file(GLOB vector_sources CONFIGURE_DEPENDS kernels/cpu/simd/*.cpp kernels/cpu/types/*.cpp)
function(add_instruction_set name)
  add_library(${name} OBJECT ${vector_sources})
  target_compile_definitions(${name} PRIVATE KTRAY_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE kernel_options)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx512 ${avx512_flags})
  add_instruction_set(avx512vnni ${avx512_flags} -mavx512vnni)
  add_instruction_set(amx ${avx512_flags} -mavx512vnni -mamx-tile -mamx-int8)
endif()

install(TARGETS _native LIBRARY DESTINATION ktray)

# GPU kernels are compiled at first use, so the wheel carries their sources.
install(DIRECTORY kernels/ DESTINATION ktray/kernels PATTERN cpu EXCLUDE PATTERN __pycache__ EXCLUDE)
