cmake_minimum_required(VERSION 3.25)
project(tokenferry VERSION 0.1.0 LANGUAGES CXX)

set(TOKENFERRY_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO for wherever nvcc is found")
set(TOKENFERRY_UCX AUTO CACHE STRING "Build the network backend: ON, OFF, or AUTO for wherever UCX's headers are found")
option(TOKENFERRY_PYTHON "Build the Python module" OFF)
option(TOKENFERRY_TESTS "Build the C++ tests and the example" OFF)
set(TOKENFERRY_SANITIZE "" CACHE STRING "Sanitizers for the host code, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(TOKENFERRY_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${TOKENFERRY_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${TOKENFERRY_SANITIZE})
endif()

include(cmake/Cuda.cmake)
include(cmake/Ucx.cmake)
find_package(Threads REQUIRED)

add_library(tokenferry STATIC
  src/runtime/arena.cpp
  src/runtime/bootstrap.cpp
  src/base/checks.cpp
  src/ops/combine.cpp
  src/ops/dispatch.cpp
  src/runtime/engine.cpp
  src/runtime/failures.cpp
  src/extras/all_gather.cpp
  src/runtime/group.cpp
  src/extras/host_table.cpp
  src/runtime/meeting.cpp
  src/base/nodes.cpp
  src/ops/operands.cpp
  src/runtime/peers.cpp
  src/extras/pipeline.cpp
  src/ops/plan.cpp
  src/runtime/settings.cpp
  src/base/socket.cpp
  src/extras/engram.cpp
  src/base/tensor.cpp
  src/backend/cpu/backend.cpp
  src/backend/cpu/machine.cpp
  src/backend/cpu/net_calls.cpp
  src/backend/cpu/rows.cpp
  src/extras/multihot.cpp
  src/net/network.cpp
  src/net/proxy.cpp
  src/net/row_service.cpp)
add_library(tokenferry::tokenferry ALIAS tokenferry)
target_compile_features(tokenferry PUBLIC cxx_std_20)
target_include_directories(tokenferry
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_link_libraries(tokenferry PRIVATE Threads::Threads)
# Sums must round exactly where the source says. Without traps, the selects in conversions vectorise.
set_source_files_properties(src/backend/cpu/rows.cpp PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-fno-trapping-math")

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # Generic tuning clears and copies short blocks with string instructions, which are slow to start.
  set_property(SOURCE src/backend/cpu/rows.cpp APPEND PROPERTY COMPILE_OPTIONS -mtune=skylake)
endif()

if(TOKENFERRY_WITH_CUDA)
  target_sources(tokenferry PRIVATE
    src/backend/cuda/extras.cu
    src/backend/cuda/backend.cpp
    src/backend/cuda/combine.cu
    src/backend/cuda/dispatch.cu
    src/backend/cuda/driver.cpp
    src/backend/cuda/memory.cpp
    src/backend/cuda/net_combine.cu
    src/backend/cuda/net_dispatch.cu
    src/backend/cuda/plan.cu
    src/extras/multihot.cu)
  target_compile_definitions(tokenferry PRIVATE TOKENFERRY_WITH_CUDA)
  target_compile_options(tokenferry PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo;--expt-relaxed-constexpr>")
  target_link_libraries(tokenferry PRIVATE CUDA::cudart_static)
else()
  target_sources(tokenferry PRIVATE src/backend/cuda/absent.cpp)
endif()

if(TOKENFERRY_UCX AND TOKENFERRY_UCX_INCLUDE_DIR)
  target_sources(tokenferry PRIVATE src/net/library.cpp src/net/ucx.cpp)
  set_source_files_properties(src/net/library.cpp src/net/ucx.cpp PROPERTIES INCLUDE_DIRECTORIES ${TOKENFERRY_UCX_INCLUDE_DIR})
  target_link_libraries(tokenferry PRIVATE ${CMAKE_DL_LIBS})
else()
  target_sources(tokenferry PRIVATE src/net/absent.cpp)
endif()

include(cmake/Install.cmake)

if(TOKENFERRY_PYTHON)
  add_subdirectory(bindings)
endif()
if(TOKENFERRY_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(examples/cpp)
  add_executable(plan_growth benchmarks/plan_growth.cpp)
  target_include_directories(plan_growth PRIVATE src)
  target_link_libraries(plan_growth PRIVATE tokenferry)
endif()
